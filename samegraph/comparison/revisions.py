"""Takes a model from a git revision, as `git:REV:PATH` names it. The work tree is never changed."""

import os
import shutil
import subprocess
import tarfile
from dataclasses import replace
from pathlib import Path

from samegraph.config.model_spec import Checkout, ModelSpec, parse_model
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.models.files_read import external_data
from samegraph.progress import Progress

_FORMS = "git:REV:FILE.onnx or git:REV:FILE.py:FACTORY"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def names_a_revision(typed: str) -> bool:
    """Whether a model is given as `git:...`."""
    return typed.strip().lower().startswith("git:")


def model_at_revision(typed: str, folder: Path, progress: Progress) -> ModelSpec:
    """Copy a revision's files into `folder`, and return the model among them.

    The path is relative to the working directory, as for any model. A module gets the whole tree,
    so that it imports the files of its own revision.
    """
    revision, file, factory = _parsed(typed.strip())
    path = Path(os.path.normpath(expanded(file).absolute()))
    path = path.parent.resolve() / path.name
    repository = _repository_of(path)
    commit = _commit_of(repository, revision)
    inside = path.relative_to(repository)
    if _git(repository, "cat-file", "-t", f"{commit}:{inside}").stdout.strip() != b"blob":
        raise UsageError(f"{revision} has no file {inside}")
    progress.step(f"Checking out {revision}")
    copy = folder / inside
    _extract(repository, commit, [] if factory else [inside], folder)
    if copy.is_symlink() and not factory:  # its target may be anywhere in the tree
        _extract(repository, commit, [], folder)
    if not copy.is_file():
        cause = "it is a broken link, or .gitattributes marks it export-ignore"
        raise UsageError(f"`git archive {revision}` does not give {inside}: {cause}")
    _refuse_lfs_pointer(copy, folder, revision)
    if factory:
        _warn_of_lfs_pointers(folder, revision, progress)
    elif weights := external_data(copy):
        _extract(repository, commit, [x.relative_to(folder) for x in weights], folder)
        for each in weights:
            _refuse_lfs_pointer(each, folder, revision)
    spec = parse_model(f"{copy}:{factory}" if factory else str(copy))
    checkout = Checkout(str(repository), str(folder))
    return replace(spec, name=typed.strip(), revision=commit, checkout=checkout)


def _parsed(typed: str) -> tuple[str, str, str]:
    """Split `git:REV:PATH[:FACTORY]`. The factory is empty for an ONNX file."""
    revision, _, model = typed[len("git:") :].partition(":")
    if not revision or not model or model.lower().endswith(".json"):
        raise UsageError(f"a model at a revision is {_FORMS}, not {typed!r}")
    if revision.startswith("-"):
        raise UsageError(f"a git revision cannot start with '-', as {revision!r} does")
    file, _, factory = model.rpartition(":")
    if file.lower().endswith(".py") and factory.isidentifier():
        return revision, file, factory
    if file.lower().endswith(".py") or model.lower().endswith(".py"):
        example = f"git:{revision}:{file or model}:factory"
        raise UsageError(f"name the function or class that builds it: {example}")
    return revision, model, ""


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    if shutil.which("git") is None:
        raise UsageError("a model at a revision needs git, which is not installed")
    command = ["git", "--literal-pathspecs", "-C", str(folder), *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)


def _error_of(done: subprocess.CompletedProcess[bytes]) -> str:
    return " ".join(done.stderr.decode(errors="replace").removeprefix("fatal:").split())


def _repository_of(path: Path) -> Path:
    """The root of the work tree that a path is in. The path itself need not exist any more."""
    nearest = next(folder for folder in path.parents if os.path.isdir(folder))  # noqa: PTH112
    done = _git(nearest, "rev-parse", "--show-toplevel")
    if done.returncode:
        raise UsageError(f"git finds no repository at {nearest}: {_error_of(done)}")
    return Path(os.fsdecode(done.stdout.rstrip(b"\n"))).resolve()


def _commit_of(repository: Path, revision: str) -> str:
    done = _git(repository, "rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")
    commit = done.stdout.decode().strip()
    if done.returncode or not commit.isalnum():  # `^main` is echoed with its caret
        is_shallow = _git(repository, "rev-parse", "--is-shallow-repository").stdout == b"true\n"
        hint = "; the clone is shallow, so fetch it first" if is_shallow else ""
        raise UsageError(f"the repository {repository} has no revision {revision!r}{hint}")
    return commit


def _extract(repository: Path, commit: str, paths: list[Path], folder: Path) -> None:
    """Write these files of a commit into `folder`, or its whole tree if `paths` is empty."""
    folder.mkdir(exist_ok=True)
    archive = folder.with_suffix(".tar")
    flags = ["--format=tar", f"--output={archive}"]
    done = _git(repository, "archive", *flags, commit, "--", *map(str, paths))
    if done.returncode:
        raise UsageError(f"`git archive {commit[:12]}` failed: {_error_of(done)}")
    # Make links last, so that no file is written through one.
    with tarfile.open(archive) as members:
        for member in sorted(members, key=tarfile.TarInfo.issym):
            path = folder / member.name
            if os.path.lexists(path) or not path.resolve().is_relative_to(folder.resolve()):
                continue
            if member.isdir():
                path.mkdir()
            elif member.issym():
                path.symlink_to(member.linkname)
            elif contents := members.extractfile(member):
                with path.open("wb") as file:
                    shutil.copyfileobj(contents, file)
    archive.unlink()


def _is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def _lfs_advice(revision: str) -> str:
    return f"run `git lfs install` and `git lfs fetch origin {revision}`"


def _refuse_lfs_pointer(path: Path, folder: Path, revision: str) -> None:
    if path.is_file() and _is_lfs_pointer(path):
        name = f"{path.relative_to(folder)} at {revision}"
        raise UsageError(f"{name} is a Git LFS pointer, not the file; {_lfs_advice(revision)}")


def _warn_of_lfs_pointers(folder: Path, revision: str, progress: Progress) -> None:
    """Warn of pointers beside a module. They are no error, since it may not read them."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    if pointer := next(filter(_is_lfs_pointer, files), None):
        progress.note(
            f"Warning: {revision} has Git LFS pointers in place of files, such as"
            f" {pointer.relative_to(folder)}. If the model reads one, {_lfs_advice(revision)}."
        )
