//! How changed Secrets, ConfigMaps and Services reach running tasks.
