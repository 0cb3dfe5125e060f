"""onnxruntime's session config entries. Those that are not named here only tune it, and are ignored."""

from collections.abc import Mapping

from splice.errors import Fail, InvalidArgument, NotOffered

_NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SAVED_DATA_FILE = "session.optimized_model_external_initializers_file_name"
_SAVED_DATA_MIN_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"

NO_ORT_FORMAT = "Splice does not read or write .ort files. Use the .onnx file."
_EXACT = "Splice does not lower the precision in this way."
_NO_COMPILED = "Splice has no compiled model files. It stores plans in a cache, which `splice compile` can fill."
REFUSED = {
    "session.load_model_format": ("ORT", NO_ORT_FORMAT),
    "session.save_model_format": ("ORT", NO_ORT_FORMAT),
    "session.set_denormal_as_zero": ("1", _EXACT),
    "optimization.enable_gelu_approximation": ("1", _EXACT),
    "optimization.enable_cast_chain_elimination": ("1", "Splice rounds wherever the model casts."),
    "mlas.enable_gemm_fastmath_arm64_bfloat16": ("1", 'Use append_provider("fused", precision="bfloat16").'),
    "session.strict_shape_type_inference": ("1", "Splice reports such conflicts as warnings, in session.explain()."),
    "session.compile_only": ("1", _NO_COMPILED),
    "ep.context_enable": ("1", _NO_COMPILED),
}


def check_entry(key: str, value: str) -> None:
    """Raise if the entry asks for something that Splice does not do."""
    if key in REFUSED and value == REFUSED[key][0]:
        raise NotOffered(f"The config entry {key} = {value} cannot be honoured. {REFUSED[key][1]} Remove the entry.")


def check_saving(path: object, entries: Mapping[str, str]) -> None:
    """Raise if the optimised model cannot be saved as asked."""
    if str(path).lower().endswith(".ort"):
        raise NotOffered(f"optimized_model_filepath is {path}. {NO_ORT_FORMAT}")
    min_bytes = entries.get(_SAVED_DATA_MIN_BYTES, "0")
    if not min_bytes.isdecimal():
        raise InvalidArgument(f"{_SAVED_DATA_MIN_BYTES} must be a whole number, but is {min_bytes!r}.")


def check_assignment_recorded(entries: Mapping[str, str]) -> None:
    if entries.get(_RECORD_ASSIGNMENT) != "1":
        raise Fail(f"The session lacks the config entry {_RECORD_ASSIGNMENT!r} = '1'. Add it, or use explain().")


def allows_fallback(entries: Mapping[str, str]) -> bool:
    return entries.get(_NO_CPU_FALLBACK) != "1"


def data_folder(entries: Mapping[str, str]) -> str:
    """The folder with the external data of a model that comes as bytes, or ""."""
    return entries.get(_DATA_FOLDER, "")


def saved_data(entries: Mapping[str, str]) -> tuple[str, int]:
    """The file for the optimised model's large weights, or "", and the bytes from which a weight is large."""
    return entries.get(_SAVED_DATA_FILE, ""), int(entries.get(_SAVED_DATA_MIN_BYTES, 1024))
