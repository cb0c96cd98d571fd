//! Any back end: a rig's, or the host's, which has no queues to stall.

use super::Rig;
use super::subject::Subject;
use streamalloc::MemoryPlacement::{self, Cpu, CpuPinned, Gpu};
use streamalloc::sim::{Outstanding, Simulator};
use streamalloc::{MemoryPool, PoolBuilder};

/// Turns each `fn case(target: Target)` into one test per back end.
macro_rules! on_every_back_end {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use streamalloc::sim::Simulator;
            use $crate::support::{Rig, target::Target};

            #[test]
            fn host() {
                super::$case(Target(None));
            }

            #[test]
            fn simulator() {
                Target::simulate(Simulator::new(), super::$case);
            }

            #[test]
            fn simulator_without_mapping() {
                Target::simulate(Simulator::new().without_mapping(), super::$case);
            }

            #[test]
            fn simulator_with_slow_fences() {
                let latency = std::time::Duration::from_micros(100);
                Target::simulate(Simulator::new().with_fence_latency(latency), super::$case);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                Rig::gpu().run(|rig| super::$case(Target(Some(rig))));
            }
        }
    )*};
}

#[derive(Clone, Copy)]
pub struct Target<'a>(pub Option<&'a Rig>);

impl<'a> Target<'a> {
    /// Runs a case, after which the device must have everything back.
    pub fn simulate(simulator: Simulator, case: impl FnOnce(Target)) {
        Rig::Simulator(simulator.clone()).run(|rig| case(Target(Some(rig))));
        assert_eq!(simulator.outstanding(), Outstanding::default());
    }

    pub fn builder(self) -> PoolBuilder {
        self.0.map_or_else(|| MemoryPool::builder().host_only(), Rig::builder)
    }

    pub fn subject(self) -> Subject {
        Subject::new(self.builder())
    }

    pub fn placements(self) -> &'static [MemoryPlacement] {
        if self.0.is_some() { &MemoryPlacement::ALL } else { &[Cpu, CpuPinned] }
    }

    /// The placements that containers can live in.
    pub fn host_placements(self) -> impl Iterator<Item = MemoryPlacement> {
        self.placements().iter().copied().filter(|&placement| placement != Gpu)
    }

    pub fn simulator(self) -> Option<&'a Simulator> {
        if let Some(Rig::Simulator(simulator)) = self.0 { Some(simulator) } else { None }
    }

    pub fn is_gpu(self) -> bool {
        matches!(self.0, Some(Rig::Gpu(_)))
    }

    pub fn can_touch(self, placement: MemoryPlacement) -> bool {
        placement != Gpu || !self.is_gpu()
    }
}
