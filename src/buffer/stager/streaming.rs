//! Copies that go around the CPU's cache.
//!
//! An ordinary store first reads its cache line, and leaves it dirty for the device to fetch. Neither
//! helps bytes that this core will not read again.

#[cfg(target_arch = "x86_64")]
pub use x86::copy;

#[cfg(not(target_arch = "x86_64"))]
pub fn copy(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    #[repr(C, align(64))]
    struct Line([__m128i; 4]);

    /// As `to.copy_from_slice(from)`.
    pub fn copy(to: &mut [u8], from: &[u8]) {
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has the feature.
            unsafe { copy_wide(to, from) }
        } else {
            copy_narrow(to, from)
        }
    }

    /// One store for each line is a sixth faster when many threads copy.
    #[target_feature(enable = "avx512f")]
    fn copy_wide(to: &mut [u8], from: &[u8]) {
        // SAFETY: each access is one line, and `by_lines` ends the stores.
        by_lines(to, from, |to, from| unsafe {
            _mm512_stream_si512(to.0.as_mut_ptr().cast(), _mm512_loadu_si512(from.as_ptr().cast()))
        });
    }

    fn copy_narrow(to: &mut [u8], from: &[u8]) {
        // SAFETY: every x86-64 has SSE2, each access lies in its line, and `by_lines` ends the stores.
        by_lines(to, from, |to, from| unsafe {
            let parts = from.as_ptr().cast::<__m128i>();
            (0..4)
                .for_each(|at| _mm_stream_si128(&raw mut to.0[at], _mm_loadu_si128(parts.add(at))));
        });
    }

    #[inline(always)]
    fn by_lines(to: &mut [u8], from: &[u8], stream: impl Fn(&mut Line, &[u8; 64])) {
        // SAFETY: any bytes are a line.
        let (head, lines, tail) = unsafe { to.align_to_mut::<Line>() };
        let (front, rest) = from.split_at(head.len());
        let (middle, back) = rest.split_at(size_of_val(lines));
        head.copy_from_slice(front);
        tail.copy_from_slice(back);
        for (to, from) in lines.iter_mut().zip(middle.as_chunks().0) {
            stream(to, from);
        }
        // SAFETY: every x86-64 has SSE.
        unsafe { _mm_sfence() };
    }

    #[test]
    fn any_length_is_copied_at_any_alignment_and_no_further() {
        let from = Vec::from_iter(1..=255_u8);
        for copy in [copy, copy_narrow] {
            for (start, len) in (0..64).flat_map(|start| (0..=255).map(move |len| (start, len))) {
                let mut to = [0; 384];
                copy(&mut to[start..][..len], &from[..len]);
                assert_eq!(
                    to[..],
                    [&vec![0; start], &from[..len], &vec![0; 384 - start - len]].concat()
                );
            }
        }
    }
}
