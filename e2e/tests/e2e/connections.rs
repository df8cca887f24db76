//! Connections that go half open, and disks that are slow.
