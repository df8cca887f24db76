//! Every way in which a task starts and ends.
