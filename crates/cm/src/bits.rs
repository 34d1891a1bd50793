//! Big-endian bit fields, and a macro that declares a record by where its fields lie.

/// A value that occupies `width` bits, starting `at` bits into a buffer.
pub(crate) trait Field {
    fn get(bytes: &[u8], at: usize, width: usize) -> Self;
    /// The field's bits in `bytes` must be zero. Bits of the value beyond `width` are dropped.
    fn put(&self, bytes: &mut [u8], at: usize, width: usize);
}

impl Field for u64 {
    fn get(bytes: &[u8], at: usize, width: usize) -> Self {
        let end = (at + width).div_ceil(8);
        let window = bytes[at / 8..end].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        window >> (end * 8 - at - width) & u64::MAX >> (64 - width)
    }

    fn put(&self, bytes: &mut [u8], at: usize, width: usize) {
        let end = (at + width).div_ceil(8);
        let window = (self & u64::MAX >> (64 - width)) << (end * 8 - at - width);
        for (byte, bits) in bytes[at / 8..end].iter_mut().rev().zip(window.to_le_bytes()) {
            *byte |= bits;
        }
    }
}

macro_rules! narrow_fields {
    ($($ty:ty),*) => {$(
        impl Field for $ty {
            fn get(bytes: &[u8], at: usize, width: usize) -> Self {
                u64::get(bytes, at, width) as Self
            }

            fn put(&self, bytes: &mut [u8], at: usize, width: usize) {
                u64::from(*self).put(bytes, at, width);
            }
        }
    )*};
}
narrow_fields!(u8, u16, u32);

impl Field for bool {
    fn get(bytes: &[u8], at: usize, width: usize) -> Self {
        u64::get(bytes, at, width) != 0
    }

    fn put(&self, bytes: &mut [u8], at: usize, width: usize) {
        u64::from(*self).put(bytes, at, width);
    }
}

impl<const N: usize> Field for [u8; N] {
    fn get(bytes: &[u8], at: usize, _: usize) -> Self {
        let mut value = [0; N];
        value.copy_from_slice(&bytes[at / 8..][..N]);
        value
    }

    fn put(&self, bytes: &mut [u8], at: usize, _: usize) {
        bytes[at / 8..][..N].copy_from_slice(self);
    }
}

/// Declares a struct of `$len` bytes. Each field gives its byte, its bit within that byte (0 is the
/// most significant) and its width in bits. The build fails if fields overlap or overrun the record.
macro_rules! record {
    ($(#[$meta:meta])* $name:ident[$len:expr] {
        $($(#[$doc:meta])* $field:ident: $ty:ty = ($byte:expr, $bit:expr, $width:expr),)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])* pub $field: $ty,)*
        }

        const _: () = {
            let mut end = 0;
            $(
                let (byte, bit, width): (usize, usize, usize) = ($byte, $bit, $width);
                assert!(byte * 8 + bit >= end);
                end = byte * 8 + bit + width;
            )*
            assert!(end <= $len * 8);
        };

        impl Field for $name {
            fn get(bytes: &[u8], at: usize, _: usize) -> Self {
                Self { $($field: Field::get(&bytes[at / 8 + $byte..], $bit, $width),)* }
            }

            fn put(&self, bytes: &mut [u8], at: usize, _: usize) {
                $(self.$field.put(&mut bytes[at / 8 + $byte..], $bit, $width);)*
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Field::get(&[0; $len], 0, 0)
            }
        }
    };
}
pub(crate) use record;
