//! Logs, as operators read them.
