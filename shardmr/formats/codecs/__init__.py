"""Codecs: how a field's bytes become a Python value, and back. `registry` has one record for each extension."""

from shardmr.formats.codecs.registry import *  # noqa: F403
