//! A pool takes addresses in proportion to its limit.

use crate::child::in_child;
use crate::support::subject::{KIB, MIB, Subject};
use streamalloc::MemoryPlacement::{self, Cpu, CpuPinned, Gpu};
use streamalloc::sim::Simulator;
use streamalloc::{MemoryPool, PoolBuilder};

/// Room to move pieces about, for each byte of the limit.
const ADDRESSES_PER_BYTE: usize = 16;

fn used_to_its_limit(builder: PoolBuilder, placement: MemoryPlacement, limit: usize) -> Subject {
    let subject = Subject::new(builder.limit(placement, limit));
    let route = subject.on_new_stream(placement);
    [100, 300 * KIB, limit].into_iter().for_each(|size| route.churn(1, size));
    subject
}

/// A field of the process's status, in the kernel's unit.
pub fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_pool_takes_addresses_from_the_driver_in_proportion_to_its_limit() {
    for (placement, limit) in [(Gpu, 16 * MIB), (CpuPinned, 16 * MIB), (Gpu, 256 * MIB)] {
        let simulator = Simulator::new();
        let subject =
            used_to_its_limit(MemoryPool::builder().simulator(&simulator), placement, limit);
        let addresses = simulator.outstanding().addresses;
        assert!((limit..=ADDRESSES_PER_BYTE * limit).contains(&addresses), "{addresses}");
        drop(subject);
        assert_eq!(simulator.outstanding(), Default::default());
    }
}

#[test]
fn a_small_pool_leaves_a_limited_address_space_to_its_process() {
    in_child(|| {
        const LIMIT: usize = 16 * MIB;
        // Counted from what is in use, since a sanitizer has taken terabytes already.
        let before = status("VmSize:") * KIB;
        let most = (before + 4096 * MIB) as libc::rlim_t;
        let limits = libc::rlimit { rlim_cur: most, rlim_max: most };
        // SAFETY: the call only reads the limits.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limits) }, 0);

        let subject = used_to_its_limit(MemoryPool::builder().host_only(), Cpu, LIMIT);
        let taken = (status("VmSize:") * KIB).saturating_sub(before);
        assert!(taken <= ADDRESSES_PER_BYTE * LIMIT, "{} MiB", taken / MIB);
        subject.assert_clean();
    });
}
