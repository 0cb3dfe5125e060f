"""onnxruntime's session config entries. Those that are not named here only tune it, and are ignored."""

from splice.errors import NotOffered

NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
SAVED_DATA_FILE = "session.optimized_model_external_initializers_file_name"
SAVED_DATA_MIN_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"

NO_ORT_FORMAT = "Splice does not read or write .ort files. Use the .onnx file."
_EXACT = "Splice does not lower the precision of results."
_NO_COMPILED = "Splice has no compiled model files; it keeps generated code in a cache."
REFUSED = {
    "session.load_model_format": ("ORT", NO_ORT_FORMAT),
    "session.save_model_format": ("ORT", NO_ORT_FORMAT),
    "session.set_denormal_as_zero": ("1", _EXACT),
    "optimization.enable_gelu_approximation": ("1", _EXACT),
    "optimization.enable_cast_chain_elimination": ("1", "Splice rounds wherever the model casts."),
    "mlas.enable_gemm_fastmath_arm64_bfloat16": ("1", _EXACT),
    "session.strict_shape_type_inference": ("1", "Splice reports such conflicts as warnings, in session.explain()."),
    "session.compile_only": ("1", _NO_COMPILED),
    "ep.context_enable": ("1", _NO_COMPILED),
}


def check_entry(key: str, value: str) -> None:
    if key in REFUSED and value == REFUSED[key][0]:
        raise NotOffered(f"The config entry {key} = {value} cannot be honoured. {REFUSED[key][1]} Remove the entry.")
