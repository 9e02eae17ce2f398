"""A long wave in a wind-driven ocean basin with islands.

The nonlinear shallow-water equations in vector-invariant form on an Arakawa C grid, on a beta
plane, with forward-backward time steps. Arrays are indexed [y, x]. `u` lives on the east face of
its cell, `v` on the north face, and vorticity on the north-east corner. The channel is periodic
in x, and land closes it in y.
"""

import argparse
from dataclasses import dataclass

import numpy as np

Field = np.ndarray


@dataclass(frozen=True)
class Settings:
    n: int
    length: float = 2.0e6  # m
    depth: float = 4000.0  # m
    gravity: float = 9.81
    f0: float = 8.0e-5
    beta: float = 2.0e-11
    density: float = 1025.0
    wind_stress: float = 0.1  # Pa
    drag: float = 2.5e-3
    viscosity: float = 500.0  # m^2/s
    courant: float = 0.5
    report_every: int = 10


def east(a: Field) -> Field:
    return np.roll(a, -1, axis=1)


def west(a: Field) -> Field:
    return np.roll(a, 1, axis=1)


def north(a: Field) -> Field:
    return np.roll(a, -1, axis=0)


def south(a: Field) -> Field:
    return np.roll(a, 1, axis=0)


class Basin:
    def __init__(self, cfg: Settings) -> None:
        self.dx = cfg.length / cfg.n
        centres = (np.arange(cfg.n) + 0.5) / cfg.n
        self.x, self.y = np.meshgrid(centres, centres)

        coast = 0.08 + 0.03 * np.sin(6 * np.pi * self.x) + 0.01 * np.cos(14 * np.pi * self.x)
        bottom = cfg.depth * np.tanh((self.y - coast) / 0.08)
        for x0, y0, radius in [(0.55, 0.5, 0.07), (0.75, 0.7, 0.05), (0.2, 0.8, 0.09)]:
            distance2 = (self.x - x0) ** 2 + (self.y - y0) ** 2
            bottom -= 1.6 * cfg.depth * np.exp(-distance2 / radius**2)

        self.wet = bottom > 0
        self.wet[0, :] = False
        self.wet[-1, :] = False
        self.depth = np.clip(bottom, 50.0, None)
        self.depth_u = 0.5 * (self.depth + east(self.depth))
        self.depth_v = 0.5 * (self.depth + north(self.depth))
        self.mask_u = (self.wet & east(self.wet)).astype(float)
        self.mask_v = (self.wet & north(self.wet)).astype(float)
        self.mask_q = self.mask_u * north(self.mask_u)

        latitude = (centres[:, np.newaxis] - 0.5) * cfg.length
        self.coriolis = cfg.f0 + cfg.beta * (latitude + 0.5 * self.dx)
        self.wind = -cfg.wind_stress * np.cos(2 * np.pi * centres)[:, np.newaxis]


class Ocean:
    def __init__(self, cfg: Settings) -> None:
        self.cfg = cfg
        self.basin = basin = Basin(cfg)
        hump = 2.0 * np.exp(-(((basin.x - 0.42) / 0.04) ** 2) - ((basin.y - 0.5) / 0.12) ** 2)
        self.eta = np.where(basin.wet, hump, 0.0)
        self.u = np.zeros_like(self.eta)
        self.v = np.zeros_like(self.eta)
        self.highest = self.eta.copy()
        self.time = 0.0

    def time_step(self) -> float:
        wave_speed = np.sqrt(self.cfg.gravity * (self.basin.depth + self.eta))
        flow_speed = max(np.abs(self.u).max(), np.abs(self.v).max())
        return self.cfg.courant * self.basin.dx / (wave_speed.max() + flow_speed)

    def continuity(self, dt: float) -> None:
        # Upwinding the depth too would make energy over steep slopes
        basin, eta = self.basin, self.eta
        flux_x = self.u * (basin.depth_u + np.where(self.u > 0, eta, east(eta)))
        flux_y = self.v * (basin.depth_v + np.where(self.v > 0, eta, north(eta)))
        divergence = (flux_x - west(flux_x) + flux_y - south(flux_y)) / self.basin.dx
        self.eta -= dt * divergence

    def vorticity(self) -> Field:
        """The mask makes the coasts free-slip."""
        dv_dx = (east(self.v) - self.v) / self.basin.dx
        du_dy = (north(self.u) - self.u) / self.basin.dx
        return (dv_dx - du_dy) * self.basin.mask_q

    def kinetic_energy(self) -> Field:
        u2, v2 = self.u**2, self.v**2
        return 0.25 * (u2 + west(u2) + v2 + south(v2))

    def momentum(self, dt: float) -> None:
        cfg, basin, u, v = self.cfg, self.basin, self.u, self.v
        dx = basin.dx
        h = basin.depth + self.eta
        h_u = 0.5 * (h + east(h))
        h_v = 0.5 * (h + north(h))
        h_q = 0.5 * (h_u + north(h_u))

        zeta = self.vorticity()
        potential_vorticity = (basin.coriolis + zeta) / h_q
        bernoulli = cfg.gravity * self.eta + self.kinetic_energy()
        divergence = (u - west(u) + v - south(v)) / dx

        # Drag is implicit, since the shelves are shallow
        v_at_u = 0.25 * (v + east(v) + south(v) + south(east(v)))
        u_at_v = 0.25 * (u + west(u) + north(u) + north(west(u)))
        drag_u = cfg.drag * np.sqrt(u**2 + v_at_u**2) / h_u
        drag_v = cfg.drag * np.sqrt(v**2 + u_at_v**2) / h_v

        transport_y = h_v * v
        q_v = potential_vorticity * 0.5 * (transport_y + east(transport_y))
        du_dt = 0.5 * (q_v + south(q_v)) - (east(bernoulli) - bernoulli) / dx
        du_dt += cfg.viscosity * (east(divergence) - divergence - zeta + south(zeta)) / dx
        du_dt += basin.wind / (cfg.density * h_u)
        self.u = basin.mask_u * (u + dt * du_dt) / (1 + dt * drag_u)

        # With the old u here, rotation would feed energy into the waves
        transport_x = h_u * self.u
        q_u = potential_vorticity * 0.5 * (transport_x + north(transport_x))
        dv_dt = -0.5 * (q_u + west(q_u)) - (north(bernoulli) - bernoulli) / dx
        dv_dt += cfg.viscosity * (north(divergence) - divergence + zeta - west(zeta)) / dx
        self.v = basin.mask_v * (v + dt * dv_dt) / (1 + dt * drag_v)

    def step(self) -> None:
        dt = self.time_step()
        self.continuity(dt)
        self.momentum(dt)
        np.maximum(self.highest, self.eta, out=self.highest)
        self.time += dt

    def report(self) -> None:
        wet = self.basin.wet
        h = self.basin.depth + self.eta
        energy = h * self.kinetic_energy() + 0.5 * self.cfg.gravity * self.eta**2
        enstrophy = np.mean(self.vorticity() ** 2)
        print(
            f"t {self.time:9.1f} s  mean level {self.eta[wet].mean():.6f} m  "
            f"energy {energy[wet].mean():.5f}  enstrophy {enstrophy:.3e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="cells along each side")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save", metavar="FILE")
    args = parser.parse_args()

    ocean = Ocean(Settings(n=args.size))
    for step in range(1, args.steps + 1):
        ocean.step()
        if step % ocean.cfg.report_every == 0:
            ocean.report()

    if args.save:
        np.savez(args.save, eta=ocean.eta, u=ocean.u, v=ocean.v, highest=ocean.highest)


if __name__ == "__main__":
    main()
