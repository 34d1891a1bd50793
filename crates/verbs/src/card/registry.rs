//! What is kept about real devices' objects, found by their addresses without a lock.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

const BUCKET_BITS: u32 = 10;

/// It is never freed, and is used again once its key is zero.
struct Node<T> {
    key: AtomicUsize,
    value: AtomicPtr<T>,
    next: AtomicPtr<Node<T>>,
}

pub struct Registry<T>([AtomicPtr<Node<T>>; 1 << BUCKET_BITS], PhantomData<Arc<T>>);

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(null_mut()) }; 1 << BUCKET_BITS], PhantomData)
    }

    fn bucket(&self, key: usize) -> &AtomicPtr<Node<T>> {
        &self.0[((key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKET_BITS)) as usize]
    }

    fn nodes(&self, key: usize) -> impl Iterator<Item = &Node<T>> {
        // SAFETY: a link is null or a leaked node.
        let follow = |link: &AtomicPtr<Node<T>>| unsafe { link.load(Acquire).as_ref() };
        std::iter::successors(follow(self.bucket(key)), move |node| follow(&node.next))
    }

    fn find(&self, key: usize) -> Option<&Node<T>> {
        self.nodes(key).find(|node| key != 0 && node.key.load(Acquire) == key)
    }

    /// Enters an object that no other thread has yet.
    pub fn insert(&self, key: usize, value: Arc<T>) {
        let value = Arc::into_raw(value).cast_mut();
        let claim = |node: &&Node<T>| node.key.compare_exchange(0, key, AcqRel, Acquire).is_ok();
        if let Some(node) = self.find(key).or_else(|| self.nodes(key).find(claim)) {
            return node.value.store(value, Release);
        }
        let node = Node { key: key.into(), value: value.into(), next: AtomicPtr::default() };
        let node: &Node<T> = Box::leak(Box::new(node));
        let _ = self.bucket(key).fetch_update(AcqRel, Acquire, |first| {
            node.next.store(first, Release);
            Some(std::ptr::from_ref(node).cast_mut())
        });
    }

    /// # Safety
    /// The object is not removed while the result is in use.
    #[inline]
    pub unsafe fn get(&self, key: usize) -> Option<&T> {
        // SAFETY: the value is null or an `Arc`'s, which the caller promises to be alive.
        unsafe { self.find(key)?.value.load(Acquire).as_ref() }
    }

    pub fn remove(&self, key: usize) -> Option<Arc<T>> {
        let node = self.find(key)?;
        let value = node.value.swap(null_mut(), AcqRel);
        node.key.store(0, Release);
        // SAFETY: it came from `Arc::into_raw`, and only this call has taken it.
        (!value.is_null()).then(|| unsafe { Arc::from_raw(value) })
    }
}
