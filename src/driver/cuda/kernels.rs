//! Loads and launches the crate's own kernels.

use super::api::{Api, Handle};
use crate::Result;
use crate::driver::RawStream;
use crate::driver::kernels::{Kernel, PTX};
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};

/// Few blocks fill the link, and leave the rest of the device to other work.
const COPY_BLOCKS: usize = 32;
const COPY_THREADS: usize = 512;
const LOOKUP_THREADS: usize = 256;

#[derive(Clone, Copy)]
pub struct Functions {
    copy_all: Handle,
    look_up: Handle,
}

/// The kernels of one context, which must be current for each call.
pub struct Kernels {
    api: &'static Api,
    /// The context's identity.
    context: u64,
    functions: OnceLock<Functions>,
}

impl Kernels {
    pub fn new(api: &'static Api, context: u64) -> Self {
        Self { api, context, functions: OnceLock::new() }
    }

    pub fn is_loaded(&self) -> bool {
        self.functions.get().is_some()
    }

    /// Loading waits for running kernels, so a context's module is loaded once, and kept for good.
    pub fn functions(&self) -> Result<Functions> {
        static LOADED: Mutex<Vec<(u64, Functions)>> = Mutex::new(Vec::new());
        if let Some(&functions) = self.functions.get() {
            return Ok(functions);
        }
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let known = loaded.iter().find(|(context, _)| *context == self.context);
        let functions = match known {
            Some(&(_, functions)) => functions,
            None => self.load().inspect(|&new| loaded.push((self.context, new)))?,
        };
        Ok(*self.functions.get_or_init(|| functions))
    }

    fn load(&self) -> Result<Functions> {
        let (api, mut module, mut copy_all, mut look_up) = (self.api, 0, 0, 0);
        // SAFETY: the text and the names end in a zero byte.
        unsafe {
            api.cuModuleLoadData(&mut module, PTX.as_ptr().cast())?;
            api.cuModuleGetFunction(&mut copy_all, module, c"copy_all".as_ptr())?;
            api.cuModuleGetFunction(&mut look_up, module, c"look_up".as_ptr())?;
        }
        Ok(Functions { copy_all, look_up })
    }

    /// # Safety
    /// As [`Streams::enqueue_kernel`](crate::driver::Streams::enqueue_kernel).
    pub unsafe fn launch(&self, on: RawStream, kernel: Kernel) -> Result<()> {
        let functions = self.functions()?;
        let (function, blocks, threads, arguments): (_, _, _, [*const c_void; 2]) = match &kernel {
            Kernel::CopyAll { table, count } => {
                let blocks = (count * 32).div_ceil(COPY_THREADS).min(COPY_BLOCKS);
                let arguments = [from_ref(table).cast(), from_ref(count).cast()];
                (functions.copy_all, blocks, COPY_THREADS, arguments)
            }
            Kernel::LookUp(lookup) => {
                let blocks = lookup.count.div_ceil(LOOKUP_THREADS).min(1 << 14);
                (functions.look_up, blocks, LOOKUP_THREADS, [from_ref(lookup).cast(); 2])
            }
        };
        let (blocks, threads, arguments) = (blocks as u32, threads as u32, arguments.as_ptr());
        // SAFETY: these are the kernel's arguments, and the caller vouches for their addresses.
        unsafe {
            let (api, extra) = (self.api, null_mut());
            api.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, on.0, arguments, extra)
        }
    }
}
