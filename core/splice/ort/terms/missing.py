"""The names of onnxruntime's that Splice lacks, each with what to do instead. docs/migrating.md lists them too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from splice.errors import NotOffered

Class = TypeVar("Class", bound=type)

_BY_OWNER = {
    "InferenceSession": {
        "Use session.explain().": "get_provider_graph_assignment_info",
        "Splice has no tuning results; it keeps generated code in a cache.": "get_tuning_results set_tuning_results",
        "Name providers in providers=[...].": "get_input_epdevices set_ep_dynamic_options",
        "Use OrtValue.device_name().": "get_input_memory_infos get_output_memory_infos",
        "Use run_with_iobinding.": "run_with_ortvaluevector",
        "CUDA graphs are released with the session.": "release_captured_graph",
    },
    "SessionOptions": {
        "Splice loads no C libraries. Write the operator with splice.OpTable.": "register_custom_ops_library",
        "Pass the model's path, or use add_external_initializers.": "add_external_initializers_from_files_in_memory",
        "Name providers in providers=[...].": (
            "add_provider_for_devices set_provider_selection_policy set_provider_selection_policy_delegate"
        ),
        "Splice has no compiled model files; it keeps generated code in a cache.": (
            "set_ep_context_data_read_func clear_ep_context_data_read_func"
        ),
        "Ctrl-C stops a load.": "set_load_cancellation_flag",
    },
    "RunOptions": {"Feed the adapter's weights as inputs.": "add_active_adapter"},
    "OrtValue": {"Use dense tensors.": "ort_value_from_sparse_tensor as_sparse_tensor"},
    "splice": {
        "Use dense tensors.": "SparseTensor OrtSparseFormat",
        "Feed the adapter's weights as inputs.": "AdapterFormat LoraAdapter",
        "Use session.explain().": "OrtEpAssignedNode OrtEpAssignedSubgraph",
        "Use OrtValue.update_inplace.": "copy_tensors OrtSyncStream",
        "Name devices as 'cpu' or 'cuda'.": (
            "OrtDevice OrtDeviceMemoryType OrtDeviceVendorId OrtMemoryInfoDeviceType OrtExternalInitializerInfo"
        ),
        "Name providers in providers=[...].": (
            "get_ep_devices OrtEpDevice OrtHardwareDevice OrtHardwareDeviceType OrtExecutionProviderDevicePolicy"
        ),
        "Splice's providers are Python packages; see `splice new-provider`.": (
            "register_execution_provider_library unregister_execution_provider_library"
        ),
        "Splice has no compiled model files; it keeps generated code in a cache.": (
            "ModelCompiler OrtCompileApiFlags OrtEpContextData OrtEpContextDataBuffer ModelPackage ModelPackageContext "
            "ModelPackageComponentContext ModelPackageOptions ModelPackageWriteMode"
        ),
        "Add a handler to the logger 'splice'.": "set_default_logger_callback",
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


@dataclass(frozen=True)
class _Gap:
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
