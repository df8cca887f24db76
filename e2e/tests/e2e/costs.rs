//! Large inputs, whose cost must grow no faster than they do.
