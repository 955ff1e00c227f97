"""The types that describe a framework and how to install it. The pins are in `runners`."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class CudaSupport:
    """The drivers and the GPUs that a build runs on."""

    version: int
    """The major release of CUDA that the driver must support."""
    compiled_for: tuple[tuple[int, int], ...] = ()
    """Compute capabilities that it and its cuDNN have machine code for. Empty if not known."""
    from_ptx: tuple[tuple[int, int], ...] = ()
    """Compute capabilities for which the driver compiles its kernels on first use."""

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Whether the build has code for this capability, or an earlier minor version of it."""
        known = self.compiled_for + self.from_ptx
        return not known or any(x[0] == capability[0] and x <= capability for x in known)


@dataclass(frozen=True)
class Recipe:
    """An environment that samegraph can make."""

    name: str
    packages: tuple[str, ...]
    """The pinned requirements to install from the package index."""
    newest_python: int
    """The newest minor version of Python 3 that it runs on. The oldest is always 3.11."""
    system_libraries: tuple[str, ...] = ()
    """The Linux libraries that its wheels need. A missing one is taken from conda-forge."""
    cuda: CudaSupport | None = None
    """The drivers and GPUs that it runs on, if it is a CUDA build."""
    stubs: tuple[str, ...] = ()
    """Packages for which the index has only a stub: a script that fetches the vendor's wheel."""
    conda: tuple[str, ...] = ()
    """Packages from conda-forge. If they include a Python, `packages` go into that one."""
    conda_alone: tuple[str, ...] = ()
    """conda-forge packages to install without their dependencies, which no longer resolve."""
    links: tuple[tuple[str, str], ...] = ()
    """Pairs of the name by which a wheel loads a library, and conda-forge's file to link it to."""
    jars: tuple[str, ...] = ()
    """Jars from Maven, with their dependencies."""
    platforms: tuple[str, ...] = ()
    """The only platforms that it is built for, as `sys.platform` and `platform.machine()`."""

    @property
    def title(self) -> str:
        """The framework's own pin, which names the recipe in messages."""
        first = (*self.jars, *self.conda_alone, *self.packages)[0]
        return first.partition(";")[0].partition(" ")[0]

    @property
    def package(self) -> str:
        """The name of the framework's own package."""
        return re.split(r"[\[=]", self.title)[0]

    @property
    def has_own_python(self) -> bool:
        """Whether its Python comes from conda-forge, rather than being a virtual environment."""
        return any(spec.startswith("python==") for spec in self.conda)


@dataclass(frozen=True)
class Framework:
    """A deep-learning framework: how to recognise it in a Python, and how to install it."""

    name: str
    modules: tuple[str, ...]
    """The modules that a Python must have to be used without an install."""
    recipes: dict[str, Recipe]
    """Its recipe for each kind of device."""
    variables: dict[str, str] = field(default_factory=dict)
    """Defaults for its workers' environment; the user's own settings win."""
    sibling: str | None = None
    """Another framework's name. A Python given for that one with `--python` is also used for this
    one, if it has this one's `modules`."""
    is_apart: bool = False
    """Whether it never runs in the user's current Python, even if that Python has its `modules`."""
    has_legacy_python: bool = False
    """Whether its Python is too old to run a worker.

    The worker then runs in samegraph's Python, and starts the old one as its *legacy subprocess*.
    """
    release: str | None = None
    """The release that the user named, if any. The installed version must begin with it."""
    older_cuda: Recipe | None = None
    """A recipe for the drivers and GPUs that the usual CUDA recipe does not run on."""

    def recipes_on(self, kind: str) -> list[Recipe]:
        """The recipes for a kind of device, the newest first."""
        usual = [self.recipes[kind]] if kind in self.recipes else []
        return [*usual, self.older_cuda] if kind == "cuda" and self.older_cuda else usual

    @property
    def all_recipes(self) -> list[Recipe]:
        """The recipes for all kinds of device, each once."""
        return [*dict.fromkeys(x for kind in self.recipes for x in self.recipes_on(kind))]


ANY_CUDA_13_GPU = CudaSupport(13, ((7, 5), (8, 0), (9, 0), (10, 0), (12, 0)))
"""A CUDA 13 build with code for all GPUs from Turing to Blackwell."""
