"""Merge primitives, so that values stay in registers instead of passing through memory."""

from splice_fused.fuse.attention import fuse_attention
from splice_fused.fuse.chains import fuse_chains
from splice_fused.fuse.hoist import hoist_maps
from splice_fused.fuse.siblings import merge_siblings
from splice_fused.fuse.spelled import fuse_spelled_out
from splice_fused.fuse.twins import merge_twins
from splice_fused.primitives import Flow


def fuse(flow: Flow) -> None:
    """Rewrite the flow in place. Each pass relies on those before it: attention is found in merged epilogues."""
    fuse_spelled_out(flow)
    hoist_maps(flow)
    fuse_chains(flow)
    fuse_attention(flow)
    merge_siblings(flow)
    merge_twins(flow)
