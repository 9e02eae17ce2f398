"""A dipole's pulse scatters off a lossy dielectric sphere: Maxwell's equations in 3-D by FDTD.

A Yee grid in a conducting box, lined with convolutional perfectly matched layers. Units make the
cell, the speed of light and the vacuum's impedance 1. A running Fourier transform gives the field
at the pulse's central frequency on the middle plane.
"""

import argparse
from dataclasses import dataclass

import numpy as np

Field = np.ndarray


@dataclass
class Setup:
    n: int
    courant: float = 0.99
    permittivity: float = 4.0
    conductivity: float = 0.02
    grading: int = 3
    alpha_max: float = 0.05
    report_every: int = 20

    @property
    def dt(self) -> float:
        return self.courant / np.sqrt(3)

    @property
    def layers(self) -> int:
        return max(self.n // 10, 3)

    @property
    def frequency(self) -> float:
        return 1 / max(self.n / 6, 10)


class AbsorbingLayer:
    """The memory of one derivative, in the two slabs at the ends of its axis."""

    def __init__(self, setup: Setup, shape: tuple[int, ...], axis: int, offset: float) -> None:
        width = setup.layers
        depth = np.clip((width - offset - np.arange(width)) / width, 0, 1)
        sigma = 0.8 * (setup.grading + 1) * depth**setup.grading
        alpha = setup.alpha_max * (1 - depth)
        b = np.exp(-(sigma + alpha) * setup.dt)
        a = sigma / (sigma + alpha) * (b - 1)

        along = [1, 1, 1]
        along[axis] = width
        slab = tuple(width if d == axis else size for d, size in enumerate(shape))
        self.sides = []
        for end, order in ((slice(None, width), 1), (slice(-width, None), -1)):
            where = (slice(None),) * axis + (end,)
            decay, gain = b[::order].reshape(along), a[::order].reshape(along)
            self.sides.append((where, decay, gain, np.zeros(slab)))

    def stretch(self, derivative: Field) -> Field:
        for where, decay, gain, psi in self.sides:
            psi *= decay
            psi += gain * derivative[where]
            derivative[where] += psi
        return derivative


class Simulation:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        n = setup.n
        self.Ex = np.zeros((n, n + 1, n + 1))
        self.Ey = np.zeros((n + 1, n, n + 1))
        self.Ez = np.zeros((n + 1, n + 1, n))
        self.Hx = np.zeros((n + 1, n, n))
        self.Hy = np.zeros((n, n + 1, n))
        self.Hz = np.zeros((n, n, n + 1))

        nodes, middles = np.arange(1.0, n), np.arange(n) + 0.5
        self.ca_x, self.cb_x = self.material(middles, nodes, nodes)
        self.ca_y, self.cb_y = self.material(nodes, middles, nodes)
        self.ca_z, self.cb_z = self.material(nodes, nodes, middles)

        self.layers: dict[str, AbsorbingLayer] = {}
        self.source = (n // 3, n // 2, n // 2)
        self.probe = (2 * n // 3, n // 2, n // 2)
        self.signal: list[float] = []
        self.phasor = np.zeros((n + 1, n + 1), dtype=complex)

    def material(self, x: Field, y: Field, z: Field) -> tuple[Field, Field]:
        setup, n = self.setup, self.setup.n
        X, Y, Z = np.meshgrid(x, y, z, indexing="ij")
        radius = np.sqrt((X - 0.58 * n) ** 2 + (Y - 0.5 * n) ** 2 + (Z - 0.5 * n) ** 2)
        inside = radius < 0.17 * n
        epsilon = np.where(inside, setup.permittivity, 1.0)
        loss = inside * setup.conductivity * setup.dt / (2 * epsilon)
        return (1 - loss) / (1 + loss), setup.dt / epsilon / (1 + loss)

    def absorb(self, name: str, derivative: Field, axis: int) -> Field:
        if name not in self.layers:
            offset = 0.5 if name.startswith("E") else 1.0
            self.layers[name] = AbsorbingLayer(self.setup, derivative.shape, axis, offset)
        return self.layers[name].stretch(derivative)

    def update_magnetic(self) -> None:
        Ex, Ey, Ez, dt = self.Ex, self.Ey, self.Ez, self.setup.dt
        dEz_dy = self.absorb("Ezy", Ez[:, 1:, :] - Ez[:, :-1, :], 1)
        dEy_dz = self.absorb("Eyz", Ey[:, :, 1:] - Ey[:, :, :-1], 2)
        dEx_dz = self.absorb("Exz", Ex[:, :, 1:] - Ex[:, :, :-1], 2)
        dEz_dx = self.absorb("Ezx", Ez[1:, :, :] - Ez[:-1, :, :], 0)
        dEy_dx = self.absorb("Eyx", Ey[1:, :, :] - Ey[:-1, :, :], 0)
        dEx_dy = self.absorb("Exy", Ex[:, 1:, :] - Ex[:, :-1, :], 1)
        self.Hx -= dt * (dEz_dy - dEy_dz)
        self.Hy -= dt * (dEx_dz - dEz_dx)
        self.Hz -= dt * (dEy_dx - dEx_dy)

    def update_electric(self) -> None:
        Ex, Ey, Ez, Hx, Hy, Hz = self.Ex, self.Ey, self.Ez, self.Hx, self.Hy, self.Hz
        dHz_dy = self.absorb("Hzy", Hz[:, 1:, 1:-1] - Hz[:, :-1, 1:-1], 1)
        dHy_dz = self.absorb("Hyz", Hy[:, 1:-1, 1:] - Hy[:, 1:-1, :-1], 2)
        dHx_dz = self.absorb("Hxz", Hx[1:-1, :, 1:] - Hx[1:-1, :, :-1], 2)
        dHz_dx = self.absorb("Hzx", Hz[1:, :, 1:-1] - Hz[:-1, :, 1:-1], 0)
        dHy_dx = self.absorb("Hyx", Hy[1:, 1:-1, :] - Hy[:-1, 1:-1, :], 0)
        dHx_dy = self.absorb("Hxy", Hx[1:-1, 1:, :] - Hx[1:-1, :-1, :], 1)
        Ex[:, 1:-1, 1:-1] = self.ca_x * Ex[:, 1:-1, 1:-1] + self.cb_x * (dHz_dy - dHy_dz)
        Ey[1:-1, :, 1:-1] = self.ca_y * Ey[1:-1, :, 1:-1] + self.cb_y * (dHx_dz - dHz_dx)
        Ez[1:-1, 1:-1, :] = self.ca_z * Ez[1:-1, 1:-1, :] + self.cb_z * (dHy_dx - dHx_dy)

    def current(self, time: float) -> float:
        """Odd about its centre, so that it leaves no charge behind."""
        cycles = self.setup.frequency * time - 1.5
        return np.sin(2 * np.pi * cycles) * np.exp(-((cycles / 0.5) ** 2))

    def step(self, index: int) -> None:
        setup = self.setup
        time = index * setup.dt
        self.update_magnetic()
        self.update_electric()
        self.Ez[self.source] -= setup.dt * self.current(time - 0.5 * setup.dt)
        self.signal.append(self.Ez[self.probe])
        turn = np.exp(-2j * np.pi * setup.frequency * time)
        self.phasor += self.Ez[:, :, setup.n // 2] * turn * setup.dt

    def energy(self) -> float:
        fields = (self.Ex, self.Ey, self.Ez, self.Hx, self.Hy, self.Hz)
        return 0.5 * sum(np.sum(field**2) for field in fields)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100, help="cells along each side")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--save", metavar="FILE")
    args = parser.parse_args()

    sim = Simulation(Setup(n=args.size))
    for step in range(1, args.steps + 1):
        sim.step(step)
        if step % sim.setup.report_every == 0:
            peak = np.abs(sim.Ez).max()
            print(f"{step:6d}  energy {sim.energy():.6e}  largest Ez {peak:.4e}")

    if args.save:
        signal = np.array(sim.signal)
        np.savez(args.save, Ex=sim.Ex, Ey=sim.Ey, Ez=sim.Ez, phasor=sim.phasor, signal=signal)


if __name__ == "__main__":
    main()
