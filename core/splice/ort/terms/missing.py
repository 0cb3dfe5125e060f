"""The names of onnxruntime's that Splice lacks, each with what to do instead. docs/migrating.md lists them too."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from splice.errors import NotOffered

Class = TypeVar("Class", bound=type)

_BY_OWNER = {
    "InferenceSession": {
        "Splice has no tuning results; it keeps generated code in a cache.": "get_tuning_results set_tuning_results",
        "Name providers in providers=[...].": "set_ep_dynamic_options",
        "CUDA graphs are released with the session.": "release_captured_graph",
    },
    "SessionOptions": {
        "Splice loads no C libraries. Write the operator with splice.OpTable.": "register_custom_ops_library",
        "Name providers in providers=[...].": (
            "add_provider_for_devices set_provider_selection_policy set_provider_selection_policy_delegate"
        ),
        "Splice has no compiled model files; it keeps generated code in a cache.": (
            "set_ep_context_data_read_func clear_ep_context_data_read_func"
        ),
        "Ctrl-C stops a load.": "set_load_cancellation_flag",
    },
    "splice": {
        "Use OrtValue.update_inplace.": "copy_tensors OrtSyncStream",
        "Name providers in providers=[...].": (
            "get_ep_devices OrtEpDevice OrtHardwareDevice OrtHardwareDeviceType OrtExecutionProviderDevicePolicy"
        ),
        "Splice's providers are Python packages; see `splice new-provider`.": (
            "register_execution_provider_library unregister_execution_provider_library"
        ),
        "Splice has no compiled model files; it keeps generated code in a cache.": (
            "ModelCompiler OrtCompileApiFlags OrtEpContextData OrtEpContextDataBuffer ModelPackage ModelPackageContext "
            "ModelPackageComponentContext ModelPackageOptions ModelPackageWriteMode OrtExternalInitializerInfo"
        ),
        "Run `splice providers`.": "print_debug_info",
    },
}
MISSING = {
    owner: {name: advice for advice, names in groups.items() for name in names.split()}
    for owner, groups in _BY_OWNER.items()
}


class _Absent(NotOffered, AttributeError):
    """A name that Splice lacks. It is an AttributeError too, so that `hasattr` tells a program what it can use."""


def absent(owner: str, name: str) -> AttributeError:
    return _Absent(f"Splice does not have onnxruntime's {name}. {MISSING[owner][name]}")


class _Gap(NamedTuple):
    """Stands where a missing method would be, and raises when it is looked up."""

    owner: str
    name: str

    def __get__(self, *_: object) -> None:
        raise absent(self.owner, self.name)


def naming_what_it_lacks(cls: Class) -> Class:
    """A class decorator: asking for a method that only onnxruntime's class has gives the advice above."""
    for name in MISSING[cls.__name__]:
        setattr(cls, name, _Gap(cls.__name__, name))
    return cls
