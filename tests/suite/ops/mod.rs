//! The ops against the F64 reference.
