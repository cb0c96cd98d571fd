//! The plain enums that every layer shares.

use std::fmt;

/// Where a block lives. The numeric values are TensorRT's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum MemoryPlacement {
    /// Unified memory, which migrates between the CPU and the GPU.
    Managed = 1,
    /// Device memory. The CPU cannot touch it.
    Gpu = 2,
    /// Ordinary pageable host memory.
    Cpu = 4,
    /// Page-locked host memory, mapped into the GPU at the same address.
    CpuPinned = 0x80,
}

impl MemoryPlacement {
    /// Every placement.
    pub const ALL: [Self; 4] = [Self::Managed, Self::Gpu, Self::Cpu, Self::CpuPinned];

    /// The placement with this numeric value.
    pub const fn from_value(value: u32) -> Option<Self> {
        match value {
            1 => Some(Self::Managed),
            2 => Some(Self::Gpu),
            4 => Some(Self::Cpu),
            0x80 => Some(Self::CpuPinned),
            _ => None,
        }
    }

    /// The position in [`Self::ALL`].
    #[inline]
    pub(crate) const fn index(self) -> usize {
        match self {
            Self::Managed => 0,
            Self::Gpu => 1,
            Self::Cpu => 2,
            Self::CpuPinned => 3,
        }
    }
}

/// What a block is for. Statistics count each separately. The numeric values are TensorRT's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum MemoryUsage {
    /// Anything else.
    #[default]
    Generic = 0,
    /// Written once, as weights are.
    Immutable = 3,
    /// Temporary workspace.
    Scratch = 5,
    /// An input or output tensor.
    IoTensor = 6,
}

impl MemoryUsage {
    /// Every usage.
    pub const ALL: [Self; 4] = [Self::Generic, Self::Immutable, Self::Scratch, Self::IoTensor];

    /// The usage with this numeric value.
    pub fn from_value(value: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&usage| usage as u32 == value)
    }

    /// The position in [`Self::ALL`].
    #[inline]
    pub(crate) const fn index(self) -> usize {
        match self {
            Self::Generic => 0,
            Self::Immutable => 1,
            Self::Scratch => 2,
            Self::IoTensor => 3,
        }
    }
}

/// What supplies a pool's memory and streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The CUDA driver.
    Cuda {
        /// The device's ordinal.
        device: u32,
    },
    /// The operating system alone. `Gpu` and `Managed` allocations fail.
    Host,
    /// A [`Simulator`](crate::sim::Simulator).
    Simulator,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda { device } => write!(f, "CUDA device {device}"),
            Self::Host => f.write_str("host (no CUDA device)"),
            Self::Simulator => f.write_str("simulator"),
        }
    }
}

/// What [`MemoryPool::seal`](crate::MemoryPool::seal) forbids. Frees always work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Seal {
    /// Taking more memory from the driver or the process heap.
    Growth = 1,
    /// Every allocation.
    Allocation = 2,
}
