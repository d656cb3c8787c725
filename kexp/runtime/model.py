"""Applies a model's bundle to one instance of that model."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kexp.runtime import native, packed, precision, regions_file
from kexp.runtime.bundle import MANIFEST, BundleError, read_manifest
from kexp.runtime.dispatch import AppliedModel
from kexp.runtime.explain import explain, outermost_paths
from kexp.runtime.fallbacks import OTHER_PART, Fallback, FallbackError, traced_placement
from kexp.runtime.forking import without_thread_pool
from kexp.runtime.forwards import Forwards
from kexp.runtime.guards.snapshot import first_failure
from kexp.runtime.kernel import import_entry
from kexp.runtime.offload import offload
from kexp.runtime.override import Override, can_override, is_overridden
from kexp.runtime.structure import find_parts, is_inside, models_in

OWN_COPIES = "its class defines __slots__, __copy__ or __del__"


class Handle(AbstractContextManager["Handle"]):
    """What `apply` did to a model. As a context manager, it undoes that at the end."""

    def __init__(self, shared: AppliedModel) -> None:
        self._shared = shared
        for region in shared.regions:
            region.override = Override(region.module, region.run)

    @property
    def calls(self) -> dict[str, int]:
        """How many calls ran a flat forward, by module path. The root module's path is empty."""
        return {region.path: calls for region in self._shared.regions if (calls := region.calls())}

    @property
    def kernel_calls(self) -> dict[str, int]:
        """How often each kernel ran in those calls."""
        ran = Counter[str]()
        for forward in (one for region in self._shared.regions for one in region.flat_forwards()):
            ran.update({label: count * forward.calls for label, count in forward.kernel_calls.items()})
        return dict(+ran)

    @property
    def fallbacks(self) -> dict[str, int]:
        """How often a region ran its original code, by reason. Regions nested in it may still have run compiled."""
        counts = Counter[str]()
        for fallback in (one for region in self._shared.regions for one in list(region.fallbacks.values())):
            counts[fallback.reason] += fallback.count
        return dict(counts)

    @property
    def packed_bytes(self) -> int:
        """The memory in packed copies of weights. A weight is packed on its first use, or by `warm`."""
        return self._shared.owner.nbytes

    @property
    def scratch_bytes(self) -> int:
        """The memory for intermediate values that is kept between calls."""
        return sum(scratch.nbytes for scratch in list(self._shared.scratch))

    def explain(self) -> str:
        """Say which modules have used the bundle and which have not, with each cause and its remedy."""
        return explain(self._shared)

    __repr__ = explain

    def warm(self, run: Callable[[], object] | None = None) -> None:
        """Pack the weights now, so that processes which are forked next share one copy. Call it last before the fork.

        `run` may call the model, for kernels that pack their own weights. No OpenMP thread is left running.
        """
        shared, guarded = self._shared, set[int]()
        warmed: list[str] = []
        with without_thread_pool(), torch.no_grad():
            for region in [] if shared.is_undone else shared.regions:
                is_nested = any(is_inside(region.path, outer) for outer in warmed)
                if is_nested and guarded.issuperset(map(id, region.module.parameters())):
                    continue  # it would pack Q, K and V once more, each on its own
                if not isinstance(state := region.warm(), Fallback):
                    warmed.append(region.path)
                    guarded |= state.weights.ids
                elif shared.strict:
                    raise FallbackError(state.message(region.path))
                else:
                    shared.warn_once(state.message(region.path))
            if shared.owner.short_of_memory:
                shared.release()
            if run is not None:
                run()

    def offload(self, folder: str | os.PathLike[str]) -> None:
        """Keep only the packed weights in memory. The originals move to a nameless file in `folder`, on a disk.

        They stay usable, and are read back where a fallback or an embedding needs them. Call it before serving.
        """
        self.warm()
        modules = {inner: None for region in self._shared.regions for inner in region.module.modules()}
        weights = {weight: None for module in modules for weight in module.parameters(recurse=False)}
        tables = [module.weight for module in modules if isinstance(module, nn.Embedding)]
        self._shared.unbind()  # the guards hold the old storages
        offload([weight for weight in weights if packed.report([weight]).copies], tables, folder, self.warm)

    def refresh(self) -> None:
        """Drop the packed copies. Call it after a sparse edit that bypasses the version counter, as `.data` does."""
        weights = (weight for region in self._shared.regions for weight in region.module.parameters())
        packed.refresh(weight for weight in weights if not nn.parameter.is_lazy(weight))  # other bundles' copies too
        self._shared.owner.short_of_memory = False
        self._shared.release()

    def undo(self) -> None:
        """Restore the model's original forwards, and free the memory that kexp held."""
        for region in self._shared.regions:
            region.override.remove()
        self._shared.is_undone = True
        self._shared.release()

    def __exit__(self, *_: object) -> None:
        self.undo()


def apply(model: Any, bundle: str | os.PathLike[str], *, pack: bool = True, strict: bool = False) -> Handle:
    """Changes this one model in place, so that its calls go through the bundle's flat forwards and kernels.

    `model` is a module, or an object that holds one, such as a pipeline. The bundle may be for a part of it.
    With `pack=False`, weights are read in place, which is slower but avoids most of the memory for packed copies.
    With `strict=True`, `FallbackError` is raised wherever a region would run its original code.
    """
    folder = Path(bundle).expanduser().resolve()
    manifest = read_manifest(folder, "model")
    if str(manifest.get("entry")).partition(":")[0] not in manifest["files"]:
        raise BundleError(f"{folder} is damaged: the entry in {MANIFEST} is none of its files.")
    with native.reusing_loads():
        handle = import_entry(folder, manifest["entry"])(model, pack)
    try:
        handle._shared.strict = strict
        _report_obstacles(handle._shared)
    except BaseException:  # a warning may be an error, and then the caller gets no handle
        handle.undo()
        raise
    return handle


def install(model: Any, folder: Path, pack: bool = True) -> Handle:
    """Applies the generated files in `folder`. A region's guards are first evaluated when it is called."""
    text, models = (folder / regions_file.REGIONS).read_bytes(), models_in(model)
    traced, kernel_files = regions_file.contents(text)
    matches = find_parts(traced, models, str(folder))
    if any(is_overridden(module) for match in matches for module in match.pairs[0].module.modules()):
        raise BundleError("A bundle is applied to this model already; call undo() on its handle first.")
    kernels: dict[str, Any] = {}
    shared = AppliedModel(kernels, Forwards(folder, kernels), packed.Owner(pack))
    for file in kernel_files:
        try:
            shared.kernels[file] = native.load(folder / file) if file.endswith(".cpp") else import_entry(folder, file)
        except Exception as error:  # no compiler on another CPU, no Triton, or whatever a kernel imports
            shared.kernel_failure = f"Kernels of {folder} cannot run here, so the original code does: {error}"
    if (folder / precision.FILE).exists():
        shared.kernels[precision.FILE] = judged = precision.Judged(folder)
        if message := judged.other_weights([pair for match in matches for pair in match.pairs]):
            warnings.warn(message, stacklevel=4)
    for match in matches:
        regions_file.add_regions(text, match, shared)
    shared.left_out |= {one.path: Fallback(OWN_COPIES) for one in shared.regions if not can_override(one.module)}
    shared.regions = [region for region in shared.regions if region.path not in shared.left_out]
    shared.uncovered = _uncovered(models, [region.path for region in shared.regions], shared.left_out)
    return Handle(shared)


def make_strict(handle: Handle) -> None:
    """Raise `FallbackError` wherever a region would run its original code, and now if that is known already."""
    handle._shared.strict = True
    _report_obstacles(handle._shared)


def _uncovered(models: Mapping[str, nn.Module], regions: list[str], left_out: Mapping[str, Any]) -> list[str]:
    """Return the outermost modules with weights that are in no region, and have none in them."""
    outermost = outermost_paths(regions)
    return outermost_paths(
        path
        for prefix, model in models.items()
        for path, module in model.named_modules(prefix=prefix)
        if not any(path == other or is_inside(path, other) or is_inside(other, path) for other in outermost)
        if path not in left_out and any(True for _ in module.parameters())
    )


def _report_obstacles(shared: AppliedModel) -> None:
    """Warn of what will make regions fall back, or raise if that is not allowed."""
    messages = [shared.kernel_failure] if shared.kernel_failure else []
    shared.has_warned = bool(messages)
    passed: dict[Any, Any] = {}
    for region in shared.regions:
        if failure := first_failure(region.module, region.guards, passed):
            messages.append(Fallback(failure).message(region.path))
            shared.has_warned |= bool(traced_placement(failure))  # the first call would say the same
            break
    left_out = [(path, one) for path, one in shared.left_out.items() if not one.reason.startswith(OTHER_PART)]
    if shared.strict or not shared.regions:
        messages += [one.message(path) for path, one in left_out[:1]]
    for message in messages:
        if shared.strict:
            raise FallbackError(message)
        warnings.warn(message, stacklevel=3)
