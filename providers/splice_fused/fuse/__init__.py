"""Merge primitives, so that values stay in registers instead of passing through memory."""

from splice_fused.fuse.chains import fuse_chains
from splice_fused.fuse.norms import fuse_norms
from splice_fused.primitives import Flow


def fuse(flow: Flow) -> None:
    fuse_norms(flow)
    fuse_chains(flow)
