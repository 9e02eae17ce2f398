"""Rayleigh-Benard convection: the incompressible Boussinesq equations in a box heated from below.

A projection method on a staggered grid, in free-fall units. Arrays are indexed [x, y], and have
ghost cells where their points don't lie on a wall. Each step corrects the last one's pressure by
red-black over-relaxation, with a limit on the number of sweeps.
"""

import argparse
from dataclasses import dataclass

import numpy as np

Field = np.ndarray


@dataclass
class Config:
    n: int
    rayleigh: float = 1.0e8
    prandtl: float = 0.71
    cfl: float = 0.4
    upwinding: float = 0.9
    omega: float = 1.7
    max_sweeps: int = 30
    check_every: int = 10
    tolerance: float = 1e-6
    report_every: int = 2

    def __post_init__(self) -> None:
        self.h = 1.0 / self.n
        self.nu = (self.prandtl / self.rayleigh) ** 0.5
        self.kappa = (self.prandtl * self.rayleigh) ** -0.5


def initial_fields(cfg: Config) -> tuple[Field, Field, Field, Field]:
    corners = np.linspace(0, 1, cfg.n + 1)
    stream = 0.05 * np.outer(np.sin(2 * np.pi * corners) ** 2, np.sin(np.pi * corners) ** 2)
    u = np.zeros((cfg.n + 1, cfg.n + 2))
    v = np.zeros((cfg.n + 2, cfg.n + 1))
    u[:, 1:-1] = np.diff(stream, axis=1) / cfg.h
    v[1:-1, :] = -np.diff(stream, axis=0) / cfg.h

    centres = (np.arange(cfg.n + 2) - 0.5) * cfg.h
    x, y = np.meshgrid(centres, centres, indexing="ij")
    T = 0.5 - y + 0.05 * np.cos(3 * np.pi * x) * np.sin(np.pi * y)
    T += 1e-3 * np.random.default_rng(1).standard_normal(T.shape)
    hydrostatic = 0.5 * y * (1 - y)
    return u, v, T, hydrostatic


def apply_walls(u: Field, v: Field, T: Field) -> None:
    """No slip everywhere; a hot floor, a cold ceiling and insulated sides."""
    u[0, :] = u[-1, :] = 0.0
    u[:, 0] = -u[:, 1]
    u[:, -1] = -u[:, -2]
    v[:, 0] = v[:, -1] = 0.0
    v[0, :] = -v[1, :]
    v[-1, :] = -v[-2, :]
    T[:, 0] = 1.0 - T[:, 1]
    T[:, -1] = -1.0 - T[:, -2]
    T[0, :] = T[1, :]
    T[-1, :] = T[-2, :]


def laplacian(a: Field, h: float) -> Field:
    return (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] - 4 * a[1:-1, 1:-1]) / h**2


def divergence(u: Field, v: Field, h: float) -> Field:
    return (u[1:, 1:-1] - u[:-1, 1:-1] + v[1:-1, 1:] - v[1:-1, :-1]) / h


def advection(q: Field, speed_x: Field, speed_y: Field, cfg: Config) -> Field:
    """A blend of central and donor-cell fluxes, given the speeds on the faces around `q`."""
    left, right = q[:-1, 1:-1], q[1:, 1:-1]
    below, above = q[1:-1, :-1], q[1:-1, 1:]
    flux_x = speed_x * (left + right) + cfg.upwinding * np.abs(speed_x) * (left - right)
    flux_y = speed_y * (below + above) + cfg.upwinding * np.abs(speed_y) * (below - above)
    return (flux_x[1:, :] - flux_x[:-1, :] + flux_y[:, 1:] - flux_y[:, :-1]) / (2 * cfg.h)


def time_step(u: Field, v: Field, cfg: Config) -> float:
    speed = np.max(np.abs(u)) + np.max(np.abs(v))
    advective = cfg.cfl * cfg.h / max(speed, 0.5)
    diffusive = 0.125 * cfg.h**2 / max(cfg.nu, cfg.kappa)
    return min(advective, diffusive)


def predict(u: Field, v: Field, T: Field, dt: float, cfg: Config) -> None:
    u_centre = 0.5 * (u[1:, 1:-1] + u[:-1, 1:-1])
    v_centre = 0.5 * (v[1:-1, 1:] + v[1:-1, :-1])
    u_corner = 0.5 * (u[:, 2:-1] + u[:, 1:-2])
    v_corner = 0.5 * (v[2:-1, :] + v[1:-2, :])
    buoyancy = 0.5 * (T[1:-1, 2:-1] + T[1:-1, 1:-2])

    du_dt = cfg.nu * laplacian(u, cfg.h) - advection(u, u_centre, v_corner, cfg)
    dv_dt = cfg.nu * laplacian(v, cfg.h) - advection(v, u_corner, v_centre, cfg) + buoyancy
    dT_dt = cfg.kappa * laplacian(T, cfg.h) - advection(T, u[:, 1:-1], v[1:-1, :], cfg)
    u[1:-1, 1:-1] += dt * du_dt
    v[1:-1, 1:-1] += dt * dv_dt
    T[1:-1, 1:-1] += dt * dT_dt


def mirror(p: Field) -> None:
    p[0, :] = p[1, :]
    p[-1, :] = p[-2, :]
    p[:, 0] = p[:, 1]
    p[:, -1] = p[:, -2]


def solve_pressure(p: Field, rhs: Field, red: Field, cfg: Config) -> float:
    source = cfg.h**2 * rhs
    inner = p[1:-1, 1:-1]
    colours = (red, ~red)
    residual = np.inf
    for sweep in range(1, cfg.max_sweeps + 1):
        for colour in colours:
            mirror(p)
            average = 0.25 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - source)
            inner[:] = np.where(colour, inner + cfg.omega * (average - inner), inner)
        if sweep % cfg.check_every == 0:
            mirror(p)
            residual = np.sqrt(np.mean((laplacian(p, cfg.h) - rhs) ** 2))
            if residual < cfg.tolerance:
                break
    return residual


def project(u: Field, v: Field, p: Field, red: Field, dt: float, cfg: Config) -> float:
    u[1:-1, 1:-1] -= dt * (p[2:-1, 1:-1] - p[1:-2, 1:-1]) / cfg.h
    v[1:-1, 1:-1] -= dt * (p[1:-1, 2:-1] - p[1:-1, 1:-2]) / cfg.h
    correction = np.zeros_like(p)
    residual = solve_pressure(correction, divergence(u, v, cfg.h) / dt, red, cfg)
    u[1:-1, 1:-1] -= dt * (correction[2:-1, 1:-1] - correction[1:-2, 1:-1]) / cfg.h
    v[1:-1, 1:-1] -= dt * (correction[1:-1, 2:-1] - correction[1:-1, 1:-2]) / cfg.h
    p += 0.5 * correction  # damped, since the solve may not have converged
    return residual


def report(time: float, u: Field, v: Field, T: Field, residual: float, cfg: Config) -> None:
    v_centre = 0.5 * (v[1:-1, 1:] + v[1:-1, :-1])
    nusselt = 1 + np.mean(v_centre * T[1:-1, 1:-1]) / cfg.kappa
    energy = 0.5 * (np.sum(u[:, 1:-1] ** 2) + np.sum(v[1:-1, :] ** 2)) * cfg.h**2
    leak = np.abs(divergence(u, v, cfg.h)).max()
    print(
        f"t {time:.5f}  Nu {nusselt:9.4f}  energy {energy:.6f}  "
        f"divergence {leak:.2e}  residual {residual:.2e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="cells along each side")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--save", metavar="FILE")
    args = parser.parse_args()

    cfg = Config(n=args.size)
    u, v, T, p = initial_fields(cfg)
    i, j = np.indices((cfg.n, cfg.n))
    red = (i + j) % 2 == 0
    time = 0.0
    for step in range(1, args.steps + 1):
        apply_walls(u, v, T)
        dt = time_step(u, v, cfg)
        predict(u, v, T, dt, cfg)
        residual = project(u, v, p, red, dt, cfg)
        time += dt
        if step % cfg.report_every == 0:
            report(time, u, v, T, residual, cfg)

    if args.save:
        np.savez(args.save, u=u, v=v, T=T[1:-1, 1:-1], p=p[1:-1, 1:-1])


if __name__ == "__main__":
    main()
