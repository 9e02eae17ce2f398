"""A shock meets a bubble of light gas: the 2-D compressible Euler equations by finite volumes.

MUSCL-Hancock in primitive variables, with a monotonised central limiter and the HLLC flux. The
channel has reflecting walls and open ends, and two layers of ghost cells.
"""

import argparse
from dataclasses import dataclass

import numpy as np

Field = np.ndarray
State = tuple[Field, Field, Field, Field]

NG = 2
INTERIOR = (slice(NG, -NG), slice(NG, -NG))


@dataclass
class Parameters:
    nx: int
    ny: int
    gamma: float = 1.4
    cfl: float = 0.4
    mach: float = 2.0
    shock_position: float = 0.3
    bubble_radius: float = 0.2
    bubble_density: float = 0.14
    floor: float = 1e-8
    report_every: int = 4

    @property
    def dx(self) -> float:
        return 1.0 / self.ny


def initial_state(par: Parameters) -> State:
    x = (np.arange(par.nx + 2 * NG) - NG + 0.5) * par.dx
    y = (np.arange(par.ny + 2 * NG) - NG + 0.5) * par.dx
    X, Y = np.meshgrid(x, y, indexing="ij")
    rho, p = np.ones_like(X), np.ones_like(X)
    u, v = np.zeros_like(X), np.zeros_like(X)

    centre = par.shock_position + par.bubble_radius
    bubble = (X - centre) ** 2 + (Y - 0.5) ** 2 < par.bubble_radius**2
    rho[bubble] = par.bubble_density

    # Rankine-Hugoniot conditions
    g, m2 = par.gamma, par.mach**2
    compression = (g + 1) * m2 / ((g - 1) * m2 + 2)
    behind = par.shock_position > X
    rho[behind] = compression
    p[behind] = (2 * g * m2 - (g - 1)) / (g + 1)
    u[behind] = par.mach * np.sqrt(g) * (1 - 1 / compression)
    return conserved(rho, u, v, p, g)


def conserved(rho: Field, u: Field, v: Field, p: Field, gamma: float) -> State:
    energy = p / (gamma - 1) + 0.5 * rho * (u**2 + v**2)
    return rho, rho * u, rho * v, energy


def primitive(state: State, par: Parameters) -> State:
    mass, mom_x, mom_y, energy = state
    rho = np.maximum(mass, par.floor)
    u = mom_x / rho
    v = mom_y / rho
    kinetic = 0.5 * rho * (u**2 + v**2)
    p = np.maximum((par.gamma - 1) * (energy - kinetic), par.floor)
    return rho, u, v, p


def fill_ghosts(state: State) -> None:
    for q, parity in zip(state, (1, 1, -1, 1), strict=True):
        q[:NG, :] = q[NG, :]
        q[-NG:, :] = q[-NG - 1, :]
        for k in range(NG):
            q[:, NG - 1 - k] = parity * q[:, NG + k]
            q[:, -NG + k] = parity * q[:, -NG - 1 - k]


def limited_slope(q: Field, axis: int) -> Field:
    backward = q - np.roll(q, 1, axis=axis)
    forward = np.roll(q, -1, axis=axis) - q
    central = 0.5 * (backward + forward)
    bound = 2 * np.minimum(np.abs(backward), np.abs(forward))
    slope = np.sign(central) * np.minimum(np.abs(central), bound)
    return np.where(backward * forward > 0, slope, 0.0)


def hllc(left: State, right: State, gamma: float) -> State:
    """Fluxes of mass, normal momentum, tangential momentum and energy."""
    rho_l, un_l, ut_l, p_l = left
    rho_r, un_r, ut_r, p_r = right
    c_l = np.sqrt(gamma * p_l / rho_l)
    c_r = np.sqrt(gamma * p_r / rho_r)
    s_l = np.minimum(un_l - c_l, un_r - c_r)
    s_r = np.maximum(un_l + c_l, un_r + c_r)
    m_l = rho_l * (s_l - un_l)
    m_r = rho_r * (s_r - un_r)
    s_star = (p_r - p_l + m_l * un_l - m_r * un_r) / (m_l - m_r)

    from_left = s_star >= 0
    rho = np.where(from_left, rho_l, rho_r)
    un = np.where(from_left, un_l, un_r)
    ut = np.where(from_left, ut_l, ut_r)
    p = np.where(from_left, p_l, p_r)
    s = np.where(from_left, s_l, s_r)
    energy = p / (gamma - 1) + 0.5 * rho * (un**2 + ut**2)

    m = rho * (s - un)
    rho_star = m / (s - s_star)
    energy_star = rho_star * (energy / rho + (s_star - un) * (s_star + p / m))
    wave = np.where(from_left, np.minimum(s, 0), np.maximum(s, 0))

    flux_mass = rho * un + wave * (rho_star - rho)
    flux_normal = rho * un**2 + p + wave * (rho_star * s_star - rho * un)
    flux_tangential = flux_mass * ut
    flux_energy = (energy + p) * un + wave * (energy_star - energy)
    return flux_mass, flux_normal, flux_tangential, flux_energy


def stable_step(rho: Field, u: Field, v: Field, p: Field, par: Parameters) -> float:
    sound = np.sqrt(par.gamma * p / rho)
    fastest = np.max(sound + np.maximum(np.abs(u), np.abs(v)))
    return par.cfl * par.dx / fastest


def advance(state: State, par: Parameters) -> float:
    fill_ghosts(state)
    rho, u, v, p = primitive(state, par)
    dt = stable_step(rho, u, v, p, par)
    rho_x, u_x, v_x, p_x = (limited_slope(q, 0) for q in (rho, u, v, p))
    rho_y, u_y, v_y, p_y = (limited_slope(q, 1) for q in (rho, u, v, p))

    half = 0.5 * dt / par.dx
    divergence = u_x + v_y
    rho_h = rho - half * (u * rho_x + v * rho_y + rho * divergence)
    u_h = u - half * (u * u_x + v * u_y + p_x / rho)
    v_h = v - half * (u * v_x + v * v_y + p_y / rho)
    p_h = p - half * (u * p_x + v * p_y + par.gamma * p * divergence)

    along_x = ((rho_h, rho_x), (u_h, u_x), (v_h, v_x), (p_h, p_x))
    left = tuple((q + 0.5 * dq)[1:-2, NG:-NG] for q, dq in along_x)
    right = tuple((q - 0.5 * dq)[2:-1, NG:-NG] for q, dq in along_x)
    flux_x = hllc(left, right, par.gamma)

    along_y = ((rho_h, rho_y), (v_h, v_y), (u_h, u_y), (p_h, p_y))
    below = tuple((q + 0.5 * dq)[NG:-NG, 1:-2] for q, dq in along_y)
    above = tuple((q - 0.5 * dq)[NG:-NG, 2:-1] for q, dq in along_y)
    g_mass, g_mom_y, g_mom_x, g_energy = hllc(below, above, par.gamma)
    flux_y = (g_mass, g_mom_x, g_mom_y, g_energy)

    for q, f, g in zip(state, flux_x, flux_y, strict=True):
        q[INTERIOR] -= dt / par.dx * (np.diff(f, axis=0) + np.diff(g, axis=1))
    return dt


def report(step: int, time: float, state: State, par: Parameters) -> None:
    rho, u, v, p = (q[INTERIOR] for q in primitive(state, par))
    mach = np.hypot(u, v) / np.sqrt(par.gamma * p / rho)
    mass = rho.sum() * par.dx**2
    print(f"{step:5d}  t {time:.5f}  mass {mass:.6f}  Mach {mach.max():.4f}  p {p.min():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="cells along each side")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--save", metavar="FILE")
    args = parser.parse_args()

    par = Parameters(nx=args.size, ny=args.size)
    state = initial_state(par)
    time = 0.0
    for step in range(1, args.steps + 1):
        time += advance(state, par)
        if step % par.report_every == 0:
            report(step, time, state, par)

    if args.save:
        rho, u, v, p = (q[INTERIOR] for q in primitive(state, par))
        np.savez(args.save, rho=rho, u=u, v=v, p=p)


if __name__ == "__main__":
    main()
