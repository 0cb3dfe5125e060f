from splice.ort.hints import OrtAllocatorType, OrtArenaCfg, OrtMemoryInfo, OrtMemType  # noqa: F401  A released path.
