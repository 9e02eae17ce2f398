"""Other people's NumPy programs: where they are, how large to run them, and what to check."""

from dataclasses import dataclass, field


@dataclass
class Program:
    path: str  # owner, repository and file on GitHub
    checked: str  # an expression for the arrays to compare
    settings: dict[str, object] = field(default_factory=dict)  # by the target of an assignment
    call: str = ""  # for a file that only defines functions
    inputs: str = ""  # made before the clock starts
    package: str = ""  # of the repository's own, which the file imports
    tolerance: float = 1e-9  # more for sums in single precision


def ocean(name: str, calls: int) -> Program:
    folder = f"dionhaefner/pyhpc-benchmarks/benchmarks/{name}"
    short = {"equation_of_state": "eos", "isoneutral_mixing": "isoneutral"}.get(name, "tke")
    return Program(
        f"{folder}/{short}_numpy.py",
        "results[-1] if isinstance(results[-1], tuple) else results[-1:]",
        call=f"for _ in range({calls}): results = [run(*inputs)]; finish()",
        inputs="inputs = [*map(np.array, sibling('__init__.py')['generate_inputs'](2**20))]",
    )


SIMULATIONS = {
    "finite_volume": Program(
        "pmocz/finitevolume-python/finitevolume.py", "Mass, Energy", {"N": 1024, "tEnd": 0.001}
    ),
    "constrained_transport": Program(
        "pmocz/constrainedtransport-python/constrainedtransport.py",
        "Mass, Energy, bx",
        {"N": 1024, "tEnd": 0.0008},
    ),
    "lattice_boltzmann": Program(
        "pmocz/latticeboltzmann-python/latticeboltzmann.py",
        "[F]",
        {"Nx": 2000, "Ny": 500, "Nt": 10},
    ),
    "shallow_water": Program(
        "jostbr/shallow-water/swe.py",
        "eta_n, u_n",
        {"N_x": 1000, "N_y": 1000, "max_time_step": 80},
    ),
    "equation_of_state": ocean("equation_of_state", 6),
    "isoneutral_mixing": ocean("isoneutral_mixing", 3),
    "turbulent_energy": ocean("turbulent_kinetic_energy", 8),
}

BOOK = "rougier/from-python-to-numpy/code"
KERNELS = "serge-sans-paille/numpy-benchmarks/numpy_benchmarks/benchmarks"
GPT_WEIGHTS = """
def dense(m, n): return {"w": np.random.normal(0, 0.02, (m, n)).astype("f"), "b": np.zeros(n, "f")}
norm = {"g": np.ones(384, "f"), "b": np.zeros(384, "f")}
blocks = [
    {"ln_1": norm, "attn": {"c_attn": dense(384, 1152), "c_proj": dense(384, 384)},
     "ln_2": norm, "mlp": {"c_fc": dense(384, 1536), "c_proj": dense(1536, 384)}} for _ in range(6)
]
words, places, text = dense(4000, 384)["w"], dense(512, 384)["w"], list(range(512))
"""
OTHERS = {
    "cavity_flow": Program(
        "Ceyron/machine-learning-and-simulation/english/simulation_scripts/"
        "lid_driven_cavity_python_simple.py",
        "u_next, p_next",
        {"N_POINTS": 1001, "N_ITERATIONS": 3, "TIME_STEP_LENGTH": 1e-6},
    ),
    "spectral_flow": Program(
        "pmocz/navier-stokes-spectral-python/navier-stokes-spectral.py",
        "vx, wz",
        {"N": 512, "tEnd": 0.006},
    ),
    "gravity": Program("pmocz/nbody-python/nbody.py", "pos, PE_save", {"N": 1500, "tEnd": 0.15}),
    "star": Program("pmocz/sph-python/sph.py", "pos, rho", {"N": 1500, "tEnd": 0.3}),
    "plasma": Program("pmocz/pic-python/pic.py", "pos, vel", {"N": 1_000_000, "tEnd": 15}),
    "molecules": Program(
        f"{KERNELS}/periodic_dist.py",
        "result",
        call="for _ in range(8): result = periodic_dist(*x, 4, True, True, True); finish()",
        inputs="x = np.random.uniform(0, 4, (3, 1500))",
    ),
    "ray_tracer": Program(
        "jamesbowman/raytrace/rt3.py", "color.components()", {"(w, h)": (1280, 960)}
    ),
    "corners": Program(
        f"{KERNELS}/harris.py",
        "[result]",
        call="for _ in range(20): result = harris(image); finish()",
        inputs="image = np.random.rand(1500, 2000)",
    ),
    "perlin_noise": Program(
        "pvigier/perlin-numpy/perlin_numpy/perlin2d.py",
        "[noise]",
        call="noise = generate_fractal_noise_2d((1024, 1024), (8, 8), 5)",
    ),
    "mandelbrot": Program(
        f"{BOOK}/mandelbrot_numpy_1.py",
        "result",
        call="result = mandelbrot(-2.25, 0.75, -1.25, 1.25, 1200, 1000, 100)",
    ),
    "gray_scott": Program(
        f"{BOOK}/gray_scott.py", "U, V", {"n": 1000}, "for frame in range(4): update(frame)"
    ),
    "flocking": Program(
        f"{BOOK}/boid_numpy.py",
        "[flock.position]",
        call="flock = Flock(1200)\nfor _ in range(8): flock.run()",
        tolerance=1e-3,
    ),
    "american_option": Program(
        "yhilpisch/dawp/python36/07_amo/LSM_primal_valuation.py", "[V0]", {"I": 100_000}
    ),
    "black_scholes": Program(
        "bh107/benchpress/benchpress/benchmarks/black_scholes/python_numpy/black_scholes.py",
        "[prices]",
        call="prices = price(spots, 5)",
        inputs="spots = np.random.uniform(58, 62, 1_000_000)",
    ),
    "reliability": Program(
        f"{KERNELS}/cronbach.py",
        "[alphas]",
        call="alphas = [cronbach(scores[:, np.random.randint(0, 20_000, 20_000)]) "
        "for _ in range(25)]",
        inputs="scores = np.random.rand(100, 20_000) + np.random.rand(20_000)",
    ),
    "perceptron": Program(
        "eriklindernoren/ML-From-Scratch/mlfromscratch/supervised_learning/multilayer_perceptron.py",
        "model.W, model.V",
        call="model = MultilayerPerceptron(128, 12, 1e-5); model.fit(x, y)",
        inputs="x, y = np.random.rand(20_000, 64), np.eye(10)[np.random.randint(0, 10, 20_000)]",
        package="mlfromscratch",
    ),
    "transformer": Program(
        "jaymody/picoGPT/gpt2_pico.py",
        "[logits]",
        call="logits = gpt2(text, words, places, blocks, norm, 6)",
        inputs=GPT_WEIGHTS,
        tolerance=1e-4,
    ),
}
