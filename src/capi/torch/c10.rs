//! What is needed of PyTorch's own libraries, which are loaded before this one is called. They have
//! no C interface, so these are C++ symbols, by the Itanium ABI and libstdc++'s layouts.

use crate::capi::boundary::c_text;
use std::ffi::{c_char, c_int, c_void};
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};

const RUNTIME: &str = "libstdc++.so.6";
const C10: &str = "libc10.so";
const C10_CUDA: &str = "libc10_cuda.so";

/// `std::string`.
type CxxString = MaybeUninit<[usize; 4]>;
/// Several times `sizeof(c10::Error)`.
const ERROR_BYTES: usize = 1024;

/// `c10::SourceLocation`.
#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

/// `c10::cuda::CUDAStream`.
#[repr(C)]
struct CudaStream {
    device: [i8; 2],
    id: i64,
}

/// # Safety
/// `T` is the symbol's type, or a pointer to its data.
unsafe fn symbol<T: Copy>(library: &str, name: &str) -> Option<T> {
    // SAFETY: the caller's promise. The library is never unloaded.
    unsafe {
        let library = ManuallyDrop::new(libloading::Library::new(library).ok()?);
        library.get::<T>(name).ok().map(|symbol| *symbol)
    }
}

/// This thread's current stream, unless it is an `ExternalStream`, which its owner may destroy.
pub fn current_own_stream(device: c_int) -> Option<*mut c_void> {
    type Current = unsafe extern "C-unwind" fn(i8) -> CudaStream;
    type Handle = unsafe extern "C-unwind" fn(&CudaStream) -> *mut c_void;
    // SAFETY: these are `getCurrentCUDAStream` and `CUDAStream::stream`. Neither throws for a device
    // that PyTorch has named.
    unsafe {
        let current = symbol::<Current>(C10_CUDA, "_ZN3c104cuda20getCurrentCUDAStreamEa")?;
        let stream = current(device.try_into().ok()?);
        let handle = symbol::<Handle>(C10_CUDA, "_ZNK3c104cuda10CUDAStream6streamEv")?(&stream);
        // An external stream's id is its handle.
        (stream.id != handle.addr() as i64).then_some(handle)
    }
}

/// Throws a `std::runtime_error`, which PyTorch raises as `RuntimeError`. Without the C++ runtime,
/// all that is left is to abort.
#[cold]
pub fn throw(text: fmt::Arguments<'_>) -> ! {
    type Throw = unsafe extern "C-unwind" fn(*const c_char) -> !;
    // SAFETY: this is `std::__throw_runtime_error`, which copies the text.
    unsafe {
        if let Some(throw) = symbol::<Throw>(RUNTIME, "_ZSt21__throw_runtime_errorPKc") {
            throw(c_text(text).as_ptr());
        }
    }
    eprintln!("{text}");
    std::process::abort()
}

/// Throws a `c10::OutOfMemoryError`, which is `torch.OutOfMemoryError`, and which has cuDNN try a
/// smaller workspace. Where that cannot be found, as `throw`.
#[cold]
pub fn throw_out_of_memory(text: fmt::Arguments<'_>) -> ! {
    try_throw_out_of_memory(&c_text(text));
    throw(text)
}

fn try_throw_out_of_memory(text: &[c_char]) -> Option<()> {
    const STRING: &str = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE";
    type Allocate = unsafe extern "C" fn(usize) -> *mut *const *const c_void;
    type NewString = unsafe extern "C-unwind" fn(*mut CxxString, *const c_char, &u8);
    type DropString = unsafe extern "C" fn(*mut CxxString);
    type NewError = unsafe extern "C-unwind" fn(*mut c_void, SourceLocation, *mut CxxString);
    type Throw = unsafe extern "C-unwind" fn(*mut c_void, *const c_void, *const c_void) -> !;
    // SAFETY: each type is its symbol's. `OutOfMemoryError` adds nothing to `Error` but its vtable,
    // whose functions start after two words, with the destructor.
    unsafe {
        let allocate = symbol::<Allocate>(RUNTIME, "__cxa_allocate_exception")?;
        let throw = symbol::<Throw>(RUNTIME, "__cxa_throw")?;
        let new_string = symbol::<NewString>(RUNTIME, &format!("_Z{STRING}C1EPKcRKS3_"))?;
        let drop_string = symbol::<DropString>(RUNTIME, &format!("_Z{STRING}D1Ev"))?;
        let new_error =
            symbol::<NewError>(C10, &format!("_ZN3c105ErrorC1ENS_14SourceLocationE{STRING}E"))?;
        let kind = symbol::<*const c_void>(C10_CUDA, "_ZTIN3c1016OutOfMemoryErrorE")?;
        let vtable =
            symbol::<*const *const c_void>(C10_CUDA, "_ZTVN3c1016OutOfMemoryErrorE")?.add(2);

        let (error, mut message) = (allocate(ERROR_BYTES), CxxString::uninit());
        new_string(&raw mut message, text.as_ptr(), &0);
        let (function, file) = (c"allocate".as_ptr(), c"streamalloc".as_ptr());
        new_error(error.cast(), SourceLocation { function, file, line: 0 }, &raw mut message);
        drop_string(&raw mut message);
        error.write(vtable);
        throw(error.cast(), kind, *vtable)
    }
}
