//! Which allocation, job or release the controllers choose.
