//! The life of the objects that programs hold pointers to.
//!
//! Each is its Rust side followed by the C structure, which the program reads and writes. Its
//! context lists it, so that events can find it and closing the context can end it.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::domain::{Allocator, Pd};
use super::prelude::*;
use crate::border::lock;

/// The Rust side of an object.
pub trait Object: Sized {
    /// The C side, which begins with the pointer to its context.
    type C;

    /// Whether something that is not a [`Draft::uses`] forbids its destruction.
    fn is_busy(&self) -> bool {
        false
    }

    /// How much of the C side it has. The rest is not allocated.
    fn c_size(&self) -> usize {
        size_of::<Self::C>()
    }

    /// Runs when it is certain to be destroyed, while its pointer is still good.
    fn leave(&self) {}
}

/// Never borrowed as a whole, since its end may be missing.
#[repr(C)]
struct Shell<T: Object> {
    /// Taken when the context is closed. As with a real device, the memory then stays allocated.
    body: Option<Body<T>>,
    c: T::C,
}

impl<T: Object> Shell<T> {
    const C_OFFSET: usize = std::mem::offset_of!(Self, c);

    fn layout(value: &T) -> Layout {
        let layout = Layout::from_size_align(Self::C_OFFSET + value.c_size(), align_of::<Self>());
        layout.expect("it is no larger than a shell")
    }
}

struct Body<T> {
    value: T,
    tag: u64,
    /// Cloned by each object that uses this one.
    users: Arc<()>,
    _uses: Box<[Arc<()>]>,
    allocator: Option<Box<Allocator>>,
}

/// A live object of ours, for the length of a call.
pub struct Handle<T: Object>(NonNull<Shell<T>>);

impl<T: Object> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Object> Copy for Handle<T> {}

impl<T: Object, C> FromC<*mut C> for Handle<T> {
    #[inline(always)]
    unsafe fn from_c(pointer: *mut C) -> Result<Self> {
        require(!pointer.is_null(), INVALID)?;
        let shell = pointer.wrapping_byte_sub(Shell::<T>::C_OFFSET).cast::<Shell<T>>();
        // SAFETY: every object begins with its context, and one of our context's is in a shell.
        unsafe {
            require(Context::is_ours(*pointer.cast()) && (*shell).body.is_some(), INVALID)?;
            Ok(Self(NonNull::new_unchecked(shell)))
        }
    }
}

impl<T: Object, C> FromC<*mut C> for Option<Handle<T>> {
    unsafe fn from_c(pointer: *mut C) -> Result<Self> {
        // SAFETY: the caller's promise.
        (!pointer.is_null()).then(|| unsafe { Handle::from_c(pointer) }).transpose()
    }
}

impl<T: Object> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.body().value
    }
}

impl<T: Object> Handle<T> {
    #[inline(always)]
    fn body(&self) -> &Body<T> {
        // SAFETY: `from_c` saw the body, and the program does not destroy what it is using.
        unsafe { (*self.0.as_ptr()).body.as_ref().unwrap_unchecked() }
    }

    /// The pointer that the program has.
    #[inline(always)]
    pub fn c(self) -> *mut T::C {
        self.0.as_ptr().wrapping_byte_add(Shell::<T>::C_OFFSET).cast()
    }

    pub fn context(&self) -> &Context {
        // SAFETY: the object begins with its context, which is ours and outlives it.
        unsafe { Context::containing(*self.c().cast()) }
    }

    /// What its events carry.
    pub fn tag(self) -> u64 {
        self.body().tag
    }

    /// Keeps it from being destroyed.
    pub fn hold(self) -> Arc<()> {
        self.body().users.clone()
    }

    /// Destroys it, once the program has acknowledged every event that it was given for it.
    pub fn destroy(self) -> Result<()> {
        let context = self.context();
        if !context.device.is_inherited() {
            require(Arc::strong_count(&self.body().users) == 1 && !self.is_busy(), BUSY)?;
            context.objects.remove(self.tag());
            self.leave();
        }
        let layout = Shell::layout(&*self);
        // SAFETY: nothing refers to the shell any more, and it came from this allocator.
        unsafe {
            let body = (*self.0.as_ptr()).body.take();
            match body.as_ref().and_then(|body| body.allocator.as_deref()) {
                Some(allocator) => allocator.free(self.0.as_ptr().cast()),
                None => dealloc(self.0.as_ptr().cast(), layout),
            }
        }
        Ok(())
    }
}

/// An object that is being made.
pub struct Draft<'a> {
    context: &'a Context,
    tag: u64,
    uses: Vec<Arc<()>>,
    allocator: Option<Allocator>,
}

impl<'a> Draft<'a> {
    pub fn new(context: &'a Context) -> Self {
        let tag = context.objects.last_tag.fetch_add(1, Ordering::Relaxed) + 1;
        Self { context, tag, uses: Vec::new(), allocator: None }
    }

    /// An object in a protection domain.
    pub fn within(pd: &'a Handle<Pd>) -> Self {
        Self { uses: vec![pd.hold()], ..Self::new(pd.context()) }
    }

    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// What C calls its handle.
    pub fn number(&self) -> u32 {
        self.tag as u32
    }

    /// Keeps `other`, which must be of the same context, from being destroyed before this.
    pub fn uses<T: Object>(&mut self, other: Handle<T>) -> Result<()> {
        require(std::ptr::eq(other.context(), self.context), INVALID)
            .because("the objects belong to different contexts")?;
        self.uses.push(other.hold());
        Ok(())
    }

    /// Takes its memory from the allocator of `pd`, if that is a parent domain with one.
    pub fn allocate_from(&mut self, pd: Handle<Pd>) {
        self.allocator = pd.allocator.map(|allocator| allocator.of(pd));
    }

    /// Hands the object to the program. The context pointer of `c` is filled in here.
    pub fn finish<T: Object>(self, c: T::C, value: T) -> Result<*mut T::C> {
        let Self { context, tag, uses, allocator } = self;
        let (layout, c_size) = (Shell::layout(&value), value.c_size());
        let given = allocator.and_then(|allocator| allocator.allocate(layout));
        // SAFETY: a shell is not empty.
        let shell = given.unwrap_or_else(|| unsafe { alloc(layout) }).cast::<Shell<T>>();
        require(!shell.is_null(), NO_MEMORY)?;
        let allocator = allocator.filter(|_| given.is_some()).map(Box::new);
        let body = Body { value, tag, users: Arc::default(), _uses: uses.into(), allocator };
        let place = shell.wrapping_byte_add(Shell::<T>::C_OFFSET).cast::<c_void>();
        // SAFETY: the memory is fresh, and has room for the body and that much of the C side.
        unsafe {
            (&raw mut (*shell).body).write(Some(body));
            place.cast::<u8>().copy_from((&raw const c).cast(), c_size);
            place.cast::<*mut ibv_context>().write(context.c());
        }
        context.objects.lock().insert(tag, Entry { c: place, end: end::<T>, unacknowledged: 0 });
        Ok(place.cast())
    }
}

unsafe fn end<T: Object>(c: *mut c_void) {
    // SAFETY: the entry was made with this type, for the C side of a shell.
    unsafe { (*c.byte_sub(Shell::<T>::C_OFFSET).cast::<Shell<T>>()).body = None }
}

struct Entry {
    c: *mut c_void,
    end: unsafe fn(*mut c_void),
    unacknowledged: u32,
}

/// A context's objects, by tag.
#[derive(Default)]
pub struct Objects {
    last_tag: AtomicU64,
    entries: Mutex<BTreeMap<u64, Entry>>,
    acknowledged: Condvar,
    /// How many threads wait for that, so that most acknowledgements need no system call.
    waiting: AtomicU64,
}

impl Objects {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        lock(&self.entries)
    }

    /// Counts an event as given to the program, and returns its object unless that is gone.
    pub fn deliver(&self, tag: u64) -> Option<*mut c_void> {
        let mut entries = self.lock();
        let entry = entries.get_mut(&tag)?;
        entry.unacknowledged = entry.unacknowledged.saturating_add(1);
        Some(entry.c)
    }

    pub fn acknowledge(&self, tag: u64, events: u32) {
        if let Some(entry) = self.lock().get_mut(&tag) {
            entry.unacknowledged = entry.unacknowledged.saturating_sub(events);
        }
        if self.waiting.load(Ordering::Relaxed) > 0 {
            self.acknowledged.notify_all();
        }
    }

    fn remove(&self, tag: u64) {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let owed = |entries: &mut BTreeMap<u64, Entry>| {
            entries.get(&tag).is_some_and(|entry| entry.unacknowledged > 0)
        };
        let entries = self.acknowledged.wait_while(self.lock(), owed);
        entries.unwrap_or_else(PoisonError::into_inner).remove(&tag);
        self.waiting.fetch_sub(1, Ordering::Relaxed);
    }

    /// Ends every object, the newest first, and says whether there were any.
    pub fn end_all(&self) -> bool {
        let entries = std::mem::take(&mut *self.lock());
        // SAFETY: the shells are allocated, and the program uses none while it closes the context.
        entries.values().rev().for_each(|entry| unsafe { (entry.end)(entry.c) });
        !entries.is_empty()
    }
}
