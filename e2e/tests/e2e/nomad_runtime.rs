//! What tasks see on a real Nomad, beside what they see on Drover.
