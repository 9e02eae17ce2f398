"""Dendrites grow into an undercooled melt: Kobayashi's anisotropic phase-field model.

    tau dphi/dt = div(eps^2 grad phi) - d/dx(eps eps' dphi/dy) + d/dy(eps eps' dphi/dx)
                  + phi (1 - phi) (phi - 1/2 + m(T)) + noise
    dT/dt = laplacian T + K dphi/dt

`phi` is 1 in the solid and 0 in the liquid, and `eps` depends on the interface's direction. Time
steps are explicit, the walls are insulated, and noise at the interface starts the side branches.
"""

import argparse
from dataclasses import dataclass

import numpy as np

Field = np.ndarray


@dataclass(frozen=True)
class Material:
    tau: float = 3.0e-4
    epsilon: float = 0.01
    anisotropy: float = 0.04
    symmetry: int = 6
    orientation: float = np.pi / 2
    latent_heat: float = 1.6
    alpha: float = 0.9
    gamma: float = 10.0
    melting_point: float = 1.0
    noise: float = 0.01


@dataclass(frozen=True)
class Grid:
    n: int
    dx: float = 0.03

    def coordinates(self) -> tuple[Field, Field]:
        axis = (np.arange(self.n) + 0.5) * self.dx
        x, y = np.meshgrid(axis, axis, indexing="ij")
        return x, y


def with_walls(a: Field) -> Field:
    return np.pad(a, 1, mode="edge")


def gradient(a: Field, dx: float) -> tuple[Field, Field]:
    padded = with_walls(a)
    d_dx = (padded[2:, 1:-1] - padded[:-2, 1:-1]) / (2 * dx)
    d_dy = (padded[1:-1, 2:] - padded[1:-1, :-2]) / (2 * dx)
    return d_dx, d_dy


def divergence(fx: Field, fy: Field, dx: float) -> Field:
    result = np.zeros_like(fx)
    result[1:-1, :] += fx[2:, :] - fx[:-2, :]
    result[:, 1:-1] += fy[:, 2:] - fy[:, :-2]
    return result / (2 * dx)


def laplacian(a: Field, dx: float) -> Field:
    """Nine points, since five would favour growth along the grid's axes."""
    p = with_walls(a)
    sides = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
    corners = p[2:, 2:] + p[2:, :-2] + p[:-2, 2:] + p[:-2, :-2]
    return (4 * sides + corners - 20 * a) / (6 * dx**2)


def nucleate(grid: Grid, rng: np.random.Generator) -> Field:
    x, y = grid.coordinates()
    side = grid.n * grid.dx
    phi = np.zeros((grid.n, grid.n))
    for _ in range(max(1, grid.n // 200)):
        x0, y0 = rng.uniform(0.2 * side, 0.8 * side, size=2)
        distance = np.sqrt((x - x0) ** 2 + (y - y0) ** 2)
        phi = np.maximum(phi, 0.5 * (1 - np.tanh((distance - 5 * grid.dx) / grid.dx)))
    return phi


def interface_width(phi_x: Field, phi_y: Field, mat: Material) -> tuple[Field, Field]:
    """`eps`, and its derivative by the angle of the interface's normal."""
    theta = np.arctan2(phi_y, phi_x)
    angle = mat.symmetry * (theta - mat.orientation)
    eps = mat.epsilon * (1 + mat.anisotropy * np.cos(angle))
    eps_prime = -mat.epsilon * mat.anisotropy * mat.symmetry * np.sin(angle)
    return eps, eps_prime


def driving_force(temperature: Field, mat: Material) -> Field:
    return mat.alpha / np.pi * np.arctan(mat.gamma * (mat.melting_point - temperature))


def phase_rate(
    phi: Field, temperature: Field, grid: Grid, mat: Material, rng: np.random.Generator
) -> Field:
    phi_x, phi_y = gradient(phi, grid.dx)
    eps, eps_prime = interface_width(phi_x, phi_y, mat)
    eps2 = eps**2
    eps2_x, eps2_y = gradient(eps2, grid.dx)
    torque = eps * eps_prime

    diffusion = eps2 * laplacian(phi, grid.dx) + eps2_x * phi_x + eps2_y * phi_y
    rotation = divergence(-torque * phi_y, torque * phi_x, grid.dx)
    well = phi * (1 - phi)
    reaction = well * (phi - 0.5 + driving_force(temperature, mat))
    noise = mat.noise * well * (rng.random(phi.shape) - 0.5)
    return (diffusion + rotation + reaction + noise) / mat.tau


def time_step(rate: Field, grid: Grid, mat: Material) -> float:
    diffusive = 0.2 * grid.dx**2
    largest_change = 0.1
    return min(diffusive, 0.5 * mat.tau, largest_change / (np.abs(rate).max() + 1e-12))


def report(time: float, phi: Field, temperature: Field, grid: Grid, mat: Material) -> None:
    phi_x, phi_y = gradient(phi, grid.dx)
    perimeter = np.sum(np.hypot(phi_x, phi_y)) * grid.dx**2
    enthalpy = np.mean(temperature - mat.latent_heat * phi)
    interface = (phi > 0.1) & (phi < 0.9)
    undercooling = mat.melting_point - temperature[interface].mean() if interface.any() else 0.0
    print(
        f"t {time:.5f}  solid cells {np.count_nonzero(phi > 0.5):7d}  perimeter {perimeter:.4f}  "
        f"undercooling {undercooling:.4f}  enthalpy {enthalpy:.8f}"
    )


def solidify(grid: Grid, mat: Material, steps: int, report_every: int = 10) -> dict[str, Field]:
    rng = np.random.default_rng(7)
    phi = nucleate(grid, rng)
    temperature = np.zeros_like(phi)
    frozen_at = np.where(phi > 0.5, 0.0, -1.0)
    time = 0.0

    for step in range(1, steps + 1):
        rate = phase_rate(phi, temperature, grid, mat, rng)
        dt = time_step(rate, grid, mat)
        phi_new = np.clip(phi + dt * rate, 0.0, 1.0)
        temperature += dt * laplacian(temperature, grid.dx) + mat.latent_heat * (phi_new - phi)
        time += dt
        frozen_at[(phi_new > 0.5) & (phi <= 0.5)] = time
        phi = phi_new
        if step % report_every == 0:
            report(time, phi, temperature, grid, mat)
    return {"phi": phi, "temperature": temperature, "frozen_at": frozen_at}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="cells along each side")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save", metavar="FILE")
    args = parser.parse_args()

    fields = solidify(Grid(args.size), Material(), args.steps)
    if args.save:
        np.savez(args.save, **fields)


if __name__ == "__main__":
    main()
