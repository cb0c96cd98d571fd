//! Has a C compiler check the header's layouts and constants against Rust's.

use crate::capi::boundary::Recorder;
use crate::capi::pool::{BACKEND_AUTO, BACKEND_CUDA, BACKEND_HOST, Budget, Config, Stats};
use crate::{ErrorCode, MemoryPlacement, MemoryUsage, Seal, Severity};
use std::fmt::Debug;
use std::mem::offset_of;
use std::process::Command;

macro_rules! fields {
    ($type:ident: $($field:ident)*) => { &[$((stringify!($field), offset_of!($type, $field))),*] };
}

macro_rules! variants {
    ($type:ident: $($variant:ident)*) => { &[$(($type::$variant, $type::$variant as usize)),*] };
}

/// C expressions, with the values that they must have.
type Facts = Vec<(String, usize)>;

fn structure<T>(name: &str, fields: &[(&str, usize)]) -> Facts {
    let offsets =
        fields.iter().map(|(field, at)| (format!("offsetof(streamalloc_{name}, {field})"), *at));
    offsets.chain([(format!("sizeof(streamalloc_{name})"), size_of::<T>())]).collect()
}

/// The constants are named as the variants are: `CpuPinned` is `CPU_PINNED`.
fn constants(prefix: &str, variants: &[(impl Debug, usize)]) -> Facts {
    let shout =
        |c: char| format!("{}{}", if c.is_uppercase() { "_" } else { "" }, c.to_uppercase());
    let name = |variant| format!("{variant:?}").chars().map(shout).collect::<String>();
    variants.iter().map(|(v, value)| (format!("STREAMALLOC_{prefix}{}", name(v)), *value)).collect()
}

#[test]
fn the_header_agrees_with_rust() {
    let config = fields!(Config: backend device managed gpu cpu cpu_pinned reserve_blocks
        reclaim_timeout_ms recorder debug);
    let codes = variants!(ErrorCode: Success UnspecifiedError InternalError InvalidArgument
        InvalidConfig FailedAllocation FailedInitialization FailedExecution FailedComputation
        InvalidState UnsupportedState);
    let backends = [("AUTO", BACKEND_AUTO), ("CUDA", BACKEND_CUDA), ("HOST", BACKEND_HOST)];
    let facts = [
        structure::<Recorder>("recorder", fields!(Recorder: report context severity)),
        structure::<Budget>("budget", fields!(Budget: limit reserve)),
        structure::<Config>("config", config),
        structure::<Stats>("stats", Stats::FIELDS),
        constants("PLACEMENT", variants!(MemoryPlacement: Managed Gpu Cpu CpuPinned)),
        constants("USAGE", variants!(MemoryUsage: Generic Immutable Scratch IoTensor)),
        constants("SEVERITY", variants!(Severity: InternalError Error Warning Info Verbose Debug)),
        constants("SEAL", variants!(Seal: Growth Allocation)),
        constants("CODE", codes),
        backends
            .map(|(name, value)| (format!("STREAMALLOC_BACKEND_{name}"), value as usize))
            .into(),
    ];
    let assertion =
        |(c, rust): &(String, usize)| format!("_Static_assert({c} == {rust}, \"{c}\");\n");
    let source = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&source, facts.iter().flatten().map(assertion).collect::<String>()).unwrap();
    let header = concat!(env!("CARGO_MANIFEST_DIR"), "/include/streamalloc.h");
    let mut compiler = Command::new("cc");
    compiler.args(["-std=c11", "-fsyntax-only", "-include", header]).arg(source.path());
    assert!(compiler.status().unwrap().success());
}
