//! Memory that is lent to a system, and the ways in which a task can ask for it.

use std::marker::PhantomData;
use std::ptr::NonNull;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Ties a handle to one system, and to its generator's thread.
pub(crate) type Brand<'s> = PhantomData<*mut &'s ()>;

/// How a task uses a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Mode {
    Read,
    Write,
    Update,
}

/// A buffer's place in its system's table, and how it is used.
pub type Use = (u32, Mode);

/// A slice's address. The order of the tasks decides who may use it.
pub struct Raw<T>(pub(crate) NonNull<[T]>);

// SAFETY: it stands for `&mut [T]` on one thread at a time, or for `&[T]` on several.
unsafe impl<T: Send + Sync> Send for Raw<T> {}

/// A slice that has been [lent](crate::System::buffer) to a system, which orders the tasks that use it.
pub struct Buffer<'s, T> {
    slice: NonNull<[T]>,
    index: u32,
    brand: Brand<'s>,
}

/// A buffer that a task reads. The task gets `&[T]`.
pub struct Input<'s, T> {
    slice: NonNull<[T]>,
    /// `None` for a constant, which nobody can write.
    index: Option<u32>,
    brand: Brand<'s>,
}

/// A buffer that a task writes. The task gets `&mut [T]`.
pub struct Output<'s, T> {
    buffer: Buffer<'s, T>,
    mode: Mode,
}

/// An [`Input`] or an [`Output`] as plain bytes, which can go to another process. `into` makes one.
#[derive(Clone, Copy)]
pub struct Operand<'s> {
    pub(crate) bytes: NonNull<[u8]>,
    pub(crate) mode: Mode,
    index: Option<u32>,
    brand: Brand<'s>,
}

macro_rules! copy {
    ($($handle:ident),*) => {$(
        impl<T> Clone for $handle<'_, T> {
            fn clone(&self) -> Self {
                *self
            }
        }
        impl<T> Copy for $handle<'_, T> {}
    )*};
}
copy!(Buffer, Input, Output);

impl<'s, T> Buffer<'s, T> {
    pub(crate) fn new(slice: NonNull<[T]>, index: u32) -> Self {
        Self { slice, index, brand: PhantomData }
    }

    /// The task waits for the buffer's last writer, and is cancelled if that did not succeed.
    pub fn read(self) -> Input<'s, T> {
        Input { slice: self.slice, index: Some(self.index), brand: PhantomData }
    }

    /// The task replaces all of it. It waits for the earlier readers and writer, however they end.
    pub fn write(self) -> Output<'s, T> {
        Output { buffer: self, mode: Mode::Write }
    }

    /// The task reads and writes it. It waits as for [`write`](Self::write), and is cancelled as for
    /// [`read`](Self::read).
    pub fn update(self) -> Output<'s, T> {
        Output { buffer: self, mode: Mode::Update }
    }

    /// Where it is. Only a task that has declared it may go there.
    pub fn as_ptr(self) -> *mut [T] {
        self.slice.as_ptr()
    }

    pub(crate) fn parts(self) -> (NonNull<[T]>, u32) {
        (self.slice, self.index)
    }
}

impl<'s, T> Input<'s, T> {
    pub(crate) fn constant(slice: &'s [T]) -> Self {
        Self { slice: slice.into(), index: None, brand: PhantomData }
    }
}

fn as_bytes<T>(slice: NonNull<[T]>) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(slice.cast(), slice.len() * size_of::<T>())
}

impl<'s, T: IntoBytes + Immutable> From<Input<'s, T>> for Operand<'s> {
    fn from(Input { slice, index, brand }: Input<'s, T>) -> Self {
        Self { bytes: as_bytes(slice), mode: Mode::Read, index, brand }
    }
}

impl<'s, T: IntoBytes + FromBytes> From<Output<'s, T>> for Operand<'s> {
    fn from(Output { buffer, mode }: Output<'s, T>) -> Self {
        Self { bytes: as_bytes(buffer.slice), mode, index: Some(buffer.index), brand: buffer.brand }
    }
}

/// Keeps [`Arguments`] to the types below, since the runtime's safety rests on what they declare.
pub trait Sealed {
    type Raw: Send + 'static;

    fn each_use(&self, each: &mut impl FnMut(Use));

    fn raw(&self) -> Self::Raw;
}

/// What a task declares: an [`Input`], an [`Output`], or a tuple or an array of them.
///
/// A slice of [`Operand`]s orders the task in the same way, and gives it nothing to look at.
pub trait Arguments<'s>: Sealed {
    /// What the task gets: the same shape, of slices.
    type Views<'a>;

    /// # Safety
    /// For `'a`, the memory exists and no other task uses it in a way that conflicts.
    #[doc(hidden)]
    unsafe fn views<'a>(raw: Self::Raw) -> Self::Views<'a>;
}

impl<T: Send + Sync + 'static> Sealed for Input<'_, T> {
    type Raw = Raw<T>;

    #[inline]
    fn each_use(&self, each: &mut impl FnMut(Use)) {
        self.index.into_iter().for_each(|index| each((index, Mode::Read)));
    }

    fn raw(&self) -> Raw<T> {
        Raw(self.slice)
    }
}

impl<'s, T: Send + Sync + 'static> Arguments<'s> for Input<'s, T> {
    type Views<'a> = &'a [T];

    unsafe fn views<'a>(raw: Raw<T>) -> Self::Views<'a> {
        // SAFETY: the caller's promise.
        unsafe { raw.0.as_ref() }
    }
}

impl<T: Send + Sync + 'static> Sealed for Output<'_, T> {
    type Raw = Raw<T>;

    #[inline]
    fn each_use(&self, each: &mut impl FnMut(Use)) {
        each((self.buffer.index, self.mode));
    }

    fn raw(&self) -> Raw<T> {
        Raw(self.buffer.slice)
    }
}

impl<'s, T: Send + Sync + 'static> Arguments<'s> for Output<'s, T> {
    type Views<'a> = &'a mut [T];

    unsafe fn views<'a>(mut raw: Raw<T>) -> Self::Views<'a> {
        // SAFETY: the caller's promise.
        unsafe { raw.0.as_mut() }
    }
}

impl Sealed for &[Operand<'_>] {
    type Raw = ();

    fn each_use(&self, each: &mut impl FnMut(Use)) {
        self.iter().filter_map(|operand| Some((operand.index?, operand.mode))).for_each(each);
    }

    fn raw(&self) {}
}

impl<'s> Arguments<'s> for &[Operand<'s>] {
    type Views<'a> = ();

    unsafe fn views<'a>((): ()) -> Self::Views<'a> {}
}

impl<A: Sealed, const N: usize> Sealed for [A; N] {
    type Raw = [A::Raw; N];

    #[inline]
    fn each_use(&self, each: &mut impl FnMut(Use)) {
        self.iter().for_each(|argument| argument.each_use(each));
    }

    fn raw(&self) -> Self::Raw {
        self.each_ref().map(A::raw)
    }
}

impl<'s, A: Arguments<'s>, const N: usize> Arguments<'s> for [A; N] {
    type Views<'a> = [A::Views<'a>; N];

    unsafe fn views<'a>(raw: Self::Raw) -> Self::Views<'a> {
        // SAFETY: the caller's promise.
        raw.map(|raw| unsafe { A::views(raw) })
    }
}

macro_rules! tuples {
    ($(($($type:ident $index:tt),*))*) => {$(
        #[allow(unused_variables, clippy::unused_unit, reason = "the empty tuple")]
        impl<$($type: Sealed),*> Sealed for ($($type,)*) {
            type Raw = ($($type::Raw,)*);

            #[inline]
            fn each_use(&self, each: &mut impl FnMut(Use)) {
                $(self.$index.each_use(each);)*
            }

            fn raw(&self) -> Self::Raw {
                ($(self.$index.raw(),)*)
            }
        }

        #[allow(unused_variables, clippy::unused_unit, reason = "the empty tuple")]
        impl<'s, $($type: Arguments<'s>),*> Arguments<'s> for ($($type,)*) {
            type Views<'a> = ($($type::Views<'a>,)*);

            unsafe fn views<'a>(raw: Self::Raw) -> Self::Views<'a> {
                // SAFETY: the caller's promise.
                ($(unsafe { $type::views(raw.$index) },)*)
            }
        }
    )*};
}

tuples! {
    ()
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
