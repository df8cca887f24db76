//! What a task gets when its job says nothing.
