//! Kernel launches that know their stream, and so can order it with those of their buffers.

use super::guard::failure;
use super::streams::submit;
use crate::storage::{Storage, StorageMut};
use crate::{
    AsOperand, DeviceArray, HostBuffer, HostBufferMut, KernelMap, Lent, MapDescriptor, MapKey,
    Operand, Result,
};
use bytemuck::Pod;
use cudarc::driver::{
    CudaFunction, CudaStream, DeviceRepr, LaunchArgs, LaunchConfig, PushKernelArg,
};
use std::any::Any;
use std::sync::Arc;

/// Adds [`ordered_launch`](Self::ordered_launch) to cudarc's streams.
pub trait OrderedLaunch {
    /// As cudarc's `launch_builder`, for a kernel whose arguments include this crate's buffers.
    fn ordered_launch<'a>(&'a self, function: &'a CudaFunction) -> Launch<'a>;
}

impl OrderedLaunch for Arc<CudaStream> {
    fn ordered_launch<'a>(&'a self, function: &'a CudaFunction) -> Launch<'a> {
        Launch {
            stream: self,
            arguments: self.launch_builder(function),
            operands: Vec::new(),
            values: Vec::new(),
        }
    }
}

/// A kernel launch that follows the work queued on the streams of its buffers, and that their later
/// work follows. The CPU does not wait, and a buffer on the launch's own stream costs nothing.
///
/// Its `arg`, from cudarc's `PushKernelArg`, takes all that cudarc's own does. It also takes a
/// reference to a [`DeviceArray`], a [`Lent`] or a [`KernelMap`].
#[must_use = "it does nothing until it is launched"]
pub struct Launch<'a> {
    stream: &'a Arc<CudaStream>,
    arguments: LaunchArgs<'a>,
    operands: Vec<Operand<'a>>,
    /// The addresses and descriptors that `arguments` points to.
    values: Vec<Arc<dyn Any>>,
}

impl<'a> Launch<'a> {
    /// Queues the kernel.
    ///
    /// # Errors
    /// The driver's, or as [`Stream::wait_for`](crate::Stream::wait_for) if the streams cannot be
    /// ordered.
    ///
    /// # Safety
    /// These are the kernel's arguments. It stays within them, and writes only those that are mutable.
    /// If a graph captures it, the memory of each `Lent` argument is lent again around every launch.
    pub unsafe fn launch(&mut self, config: LaunchConfig) -> Result<()> {
        // SAFETY: the caller's promise.
        let launch = || unsafe { self.arguments.launch(config) }.map_err(failure("cuLaunchKernel"));
        submit(self.stream, &self.operands, launch).map(drop)
    }

    /// As [`launch`](Self::launch), for a cooperative kernel.
    ///
    /// # Errors
    /// The same.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn launch_cooperative(&mut self, config: LaunchConfig) -> Result<()> {
        let failure = failure("cuLaunchCooperativeKernel");
        // SAFETY: the caller's promise.
        let launch = || unsafe { self.arguments.launch_cooperative(config) }.map_err(failure);
        submit(self.stream, &self.operands, launch).map(drop)
    }

    fn push(&mut self, value: impl DeviceRepr + Any, operand: Operand<'a>) -> &mut Self {
        let value = Arc::new(value);
        // SAFETY: `values` keeps it at this address, and is dropped after `arguments`.
        self.arguments.arg(unsafe { &*Arc::as_ptr(&value) });
        self.values.push(value);
        self.operands.push(operand);
        self
    }
}

// SAFETY: cudarc's own implementation takes the argument.
unsafe impl<'a, A> PushKernelArg<A> for Launch<'a>
where
    LaunchArgs<'a>: PushKernelArg<A>,
{
    fn arg(&mut self, argument: A) -> &mut Self {
        self.arguments.arg(argument);
        self
    }
}

// SAFETY: it is plain data with C's layout.
unsafe impl DeviceRepr for MapDescriptor {}

// SAFETY: the argument is a device address, which the borrow keeps in place and valid.
unsafe impl<'a, 'b: 'a, T: Pod, S: Storage> PushKernelArg<&'b DeviceArray<T, S>> for Launch<'a> {
    fn arg(&mut self, buffer: &'b DeviceArray<T, S>) -> &mut Self {
        self.push(buffer.as_operand().device_address(), buffer.as_operand())
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T: Pod, S: StorageMut> PushKernelArg<&'b mut DeviceArray<T, S>>
    for Launch<'a>
{
    fn arg(&mut self, buffer: &'b mut DeviceArray<T, S>) -> &mut Self {
        self.arg(&*buffer)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T: Pod, B: HostBuffer<T>> PushKernelArg<&'b Lent<T, B>> for Launch<'a> {
    fn arg(&mut self, lent: &'b Lent<T, B>) -> &mut Self {
        // A loan that ends after the capture gives its memory back, to be lent around each launch.
        let (address, pool) = (lent.device_address(), lent.as_operand().pool());
        self.push(address, Operand::from_raw(address, lent.len(), pool, lent.stream()))
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T: Pod, B: HostBufferMut<T>> PushKernelArg<&'b mut Lent<T, B>>
    for Launch<'a>
{
    fn arg(&mut self, lent: &'b mut Lent<T, B>) -> &mut Self {
        self.arg(&*lent)
    }
}

// SAFETY: the argument describes a table, which the borrow keeps in place and unchanged.
unsafe impl<'a, 'b: 'a, K: MapKey, V: Pod, S: AsOperand> PushKernelArg<&'b KernelMap<K, V, S>>
    for Launch<'a>
{
    fn arg(&mut self, map: &'b KernelMap<K, V, S>) -> &mut Self {
        self.push(map.descriptor(), map.as_operand())
    }
}
