//! What earlier releases have stored opens whole.
