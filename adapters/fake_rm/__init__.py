"""A scripted resource manager on a virtual clock, for tests."""

from apportion.adapters.fake_rm.fake import FakeRM
from apportion.adapters.fake_rm.predicates import MockPredicates

__all__ = ["FakeRM", "MockPredicates"]
