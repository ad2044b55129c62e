"""Detects a project's toolchain from its manifests."""
