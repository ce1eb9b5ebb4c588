//! The kernels' launchers and their arguments, defined once for Rust and CUDA C++.
//!
//! `scripts/generate-abi` turns each file here into the header of the same name in `cuda/abi`, and
//! writes the assertions of sizes and offsets for both languages. Run it after any change here.
//! A line `use super::NAME::..` becomes an `#include`. Flags are `i32`, and a null pointer is 0.

mod adapter;
mod attention;
mod common;
mod gate;
mod gemm;
#[rustfmt::skip]
mod layout;
mod matvec;
mod moe;
mod offload;
mod quantize;
mod recurrent;
mod sample;
mod step;
mod weights;

pub(super) use {
    adapter::*, attention::*, common::*, gate::*, gemm::*, matvec::*, moe::*, offload::*,
    quantize::*, recurrent::*, sample::*, step::*, weights::*,
};

/// A device address, as cudarc gives it.
pub(super) type Pointer = u64;

/// A device address that is `const T*` in C++.
type Const<T> = <T as Pointee>::Address;

/// A device address that is `T*` in C++.
type Mut<T> = <T as Pointee>::Address;

/// Lets the two aliases above name a type that only C++ uses.
pub trait Pointee {
    type Address;
}

impl<T> Pointee for T {
    type Address = Pointer;
}

/// A `cudaError_t`; zero is success.
pub(super) type Status = std::ffi::c_int;
