"""Channel flow past a cylinder with a splitter plate, by the D2Q9 lattice Boltzmann method.

BGK collisions with a Smagorinsky eddy viscosity, bounce-back on solids, a Zou-He velocity inlet
and a zero-gradient outlet. Everything is in lattice units, and populations are indexed [i, x, y].
"""

import argparse
from dataclasses import dataclass

import numpy as np

Field = np.ndarray

#   6 2 5
#   3 0 1
#   7 4 8
CX = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
CY = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
WEIGHTS = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
OPPOSITE = [0, 3, 4, 1, 2, 7, 8, 5, 6]
WESTWARD = [3, 6, 7]


@dataclass
class Case:
    nx: int
    ny: int
    reynolds: float = 150.0
    inflow: float = 0.05
    smagorinsky: float = 0.15
    report_every: int = 5

    @property
    def diameter(self) -> float:
        return self.ny / 5

    @property
    def tau(self) -> float:
        viscosity = self.inflow * self.diameter / self.reynolds
        return 3 * viscosity + 0.5


def make_obstacle(case: Case) -> Field:
    x, y = np.ogrid[: case.nx, : case.ny]
    # Off centre, so that shedding starts by itself
    x0, y0 = case.nx / 5, 0.49 * case.ny
    cylinder = (x - x0) ** 2 + (y - y0) ** 2 <= (case.diameter / 2) ** 2
    thickness = max(1.0, case.diameter / 20)
    plate = (x > x0) & (x < x0 + case.diameter) & (np.abs(y - y0) < thickness)
    return cylinder | plate


def inlet_profile(case: Case) -> Field:
    s = np.linspace(0.0, 1.0, case.ny)
    return 6 * case.inflow * s * (1 - s)


def equilibrium(rho: Field, ux: Field, uy: Field) -> Field:
    speed2 = ux**2 + uy**2
    feq = np.empty((9, *rho.shape))
    for i in range(9):
        cu = 3 * (CX[i] * ux + CY[i] * uy)
        feq[i] = WEIGHTS[i] * rho * (1 + cu + 0.5 * cu**2 - 1.5 * speed2)
    return feq


def moments(f: Field) -> tuple[Field, Field, Field]:
    rho = np.sum(f, axis=0)
    ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / rho
    uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / rho
    return rho, ux, uy


def relaxation_time(f_neq: Field, rho: Field, case: Case) -> Field:
    diagonals = f_neq[5:].sum(axis=0)
    pi_xx = f_neq[1] + f_neq[3] + diagonals
    pi_yy = f_neq[2] + f_neq[4] + diagonals
    pi_xy = f_neq[5] - f_neq[6] + f_neq[7] - f_neq[8]
    stress = np.sqrt(2 * (pi_xx**2 + pi_yy**2 + 2 * pi_xy**2))
    return 0.5 * (case.tau + np.sqrt(case.tau**2 + 18 * case.smagorinsky**2 * stress / rho))


def collide(f: Field, solid: Field, case: Case) -> Field:
    rho, ux, uy = moments(f)
    f_neq = f - equilibrium(rho, ux, uy)
    f_post = f - f_neq / relaxation_time(f_neq, rho, case)
    for i in range(9):
        f_post[i, solid] = f[OPPOSITE[i], solid]
    return f_post


def stream(f_post: Field, f: Field) -> None:
    for i in range(9):
        f[i] = np.roll(np.roll(f_post[i], CX[i], axis=0), CY[i], axis=1)


def apply_inlet(f: Field, profile: Field) -> None:
    edge, u = f[:, 0, 1:-1], profile[1:-1]
    rho = (edge[[0, 2, 4]].sum(axis=0) + 2 * edge[WESTWARD].sum(axis=0)) / (1 - u)
    shear = 0.5 * (edge[2] - edge[4])
    edge[1] = edge[3] + 2 / 3 * rho * u
    edge[5] = edge[7] - shear + rho * u / 6
    edge[8] = edge[6] + shear + rho * u / 6


def apply_outlet(f: Field) -> None:
    f[WESTWARD, -1, :] = f[WESTWARD, -2, :]


def force_coefficients(f: Field, obstacle: Field, case: Case) -> tuple[float, float]:
    """Drag and lift, from the momentum of the populations that have just hit the obstacle."""
    drag = lift = 0.0
    for i in range(1, 9):
        from_fluid = obstacle & ~np.roll(obstacle, (CX[i], CY[i]), axis=(0, 1))
        exchanged = 2 * f[i][from_fluid].sum()
        drag += CX[i] * exchanged
        lift += CY[i] * exchanged
    dynamic = 0.5 * case.inflow**2 * case.diameter
    return drag / dynamic, lift / dynamic


def flow_fields(f: Field, solid: Field) -> dict[str, Field]:
    rho, ux, uy = moments(f)
    ux[solid] = 0
    uy[solid] = 0
    vorticity = np.gradient(uy, axis=0) - np.gradient(ux, axis=1)
    return {"rho": rho, "ux": ux, "uy": uy, "vorticity": vorticity}


def report(step: int, f: Field, obstacle: Field, solid: Field, case: Case) -> None:
    flow = flow_fields(f, solid)
    mach = np.sqrt(3 * (flow["ux"] ** 2 + flow["uy"] ** 2)).max()
    if not np.isfinite(mach):
        raise RuntimeError(f"diverged by step {step}")
    drag, lift = force_coefficients(f, obstacle, case)
    density = flow["rho"][~solid].mean()
    print(f"{step:6d}  density {density:.6f}  Mach {mach:.4f}  Cd {drag:8.3f}  Cl {lift:8.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="the root of the number of cells")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--save", metavar="FILE")
    args = parser.parse_args()

    case = Case(nx=2 * args.size, ny=args.size // 2)
    obstacle = make_obstacle(case)
    solid = obstacle.copy()
    solid[:, [0, -1]] = True
    profile = inlet_profile(case)
    ux = np.where(solid, 0.0, profile[np.newaxis, :])
    f = equilibrium(np.ones_like(ux), ux, np.zeros_like(ux))

    for step in range(1, args.steps + 1):
        f_post = collide(f, solid, case)
        stream(f_post, f)
        apply_inlet(f, profile)
        apply_outlet(f)
        if step % case.report_every == 0:
            report(step, f, obstacle, solid, case)

    if args.save:
        np.savez(args.save, **flow_fields(f, solid))


if __name__ == "__main__":
    main()
