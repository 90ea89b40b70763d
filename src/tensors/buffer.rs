//! Memory to read files into.

const CACHE_LINE_BYTES: usize = 64;

/// `length` elements of `buffer` that start on a cache line. They may hold old values.
///
/// A large allocation starts 16 bytes into its page, and on AMD's Zen the kernel copies a file to such
/// an address at a fifth of its usual speed.
pub fn aligned<T: Copy + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    let needed = length + CACHE_LINE_BYTES / size_of::<T>();
    if buffer.len() < needed {
        buffer.resize(needed, T::default());
    }
    let address = buffer.as_ptr().addr();
    let padding = (address.next_multiple_of(CACHE_LINE_BYTES) - address) / size_of::<T>();
    &mut buffer[padding..padding + length]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_starts_on_a_cache_line_as_it_grows_and_shrinks() {
        let mut buffer: Vec<f32> = Vec::new();
        for length in [0, 1, 1000, 1 << 20, 7] {
            let values = aligned(&mut buffer, length);
            assert_eq!(values.len(), length);
            assert_eq!(values.as_ptr().addr() % CACHE_LINE_BYTES, 0);
        }
    }
}
