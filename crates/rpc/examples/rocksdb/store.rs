//! RocksDB, through the C interface of the system's library. It is loaded when the example runs, so
//! that the workspace builds without it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use anyhow::{Result, anyhow, ensure};

type Handle = *mut c_void;
type Fault = *mut *mut c_char;

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case, reason = "the names are RocksDB's")]
        struct Library {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn load() -> Result<Self> {
                // SAFETY: the name ends with a zero.
                let library = unsafe { libc::dlopen(c"librocksdb.so".as_ptr(), libc::RTLD_NOW) };
                ensure!(!library.is_null(), "cannot load librocksdb.so; install librocksdb-dev");
                Ok(Self {
                    // SAFETY: as above, and the signatures are those of rocksdb/c.h.
                    $($name: unsafe {
                        let name = concat!("rocksdb_", stringify!($name), "\0");
                        let symbol = libc::dlsym(library, name.as_ptr().cast());
                        ensure!(!symbol.is_null(), "librocksdb.so lacks {name}");
                        std::mem::transmute::<Handle, unsafe extern "C" fn($($argument),*) $(-> $result)?>(symbol)
                    },)*
                })
            }
        }
    };
}

library! {
    options_create() -> Handle;
    options_destroy(Handle);
    options_set_create_if_missing(Handle, u8);
    readoptions_create() -> Handle;
    readoptions_destroy(Handle);
    writeoptions_create() -> Handle;
    writeoptions_destroy(Handle);
    writeoptions_disable_WAL(Handle, i32);
    open(Handle, *const c_char, Fault) -> Handle;
    close(Handle);
    put(Handle, Handle, *const u8, usize, *const u8, usize, Fault);
    get(Handle, Handle, *const u8, usize, *mut usize, Fault) -> *mut u8;
    create_iterator(Handle, Handle) -> Handle;
    iter_seek(Handle, *const u8, usize);
    iter_seek_to_first(Handle);
    iter_valid(Handle) -> u8;
    iter_next(Handle);
    iter_value(Handle, *mut usize) -> *const u8;
    iter_destroy(Handle);
    free(Handle);
}

pub struct Store {
    library: Library,
    database: Handle,
    reads: Handle,
    writes: Handle,
}

// SAFETY: RocksDB lets threads share a database, and options that nobody changes.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

impl Library {
    /// Makes a call that reports a failure through its last argument.
    fn checked<T>(&self, call: impl FnOnce(Fault) -> T) -> Result<T> {
        let mut fault = ptr::null_mut();
        let value = call(&mut fault);
        if fault.is_null() {
            return Ok(value);
        }
        // SAFETY: RocksDB has stored a C string, which is ours to free.
        unsafe {
            let error = anyhow!("RocksDB: {}", CStr::from_ptr(fault).to_string_lossy());
            (self.free)(fault.cast());
            Err(error)
        }
    }
}

impl Store {
    pub fn open(directory: &Path) -> Result<Self> {
        let (library, path) = (Library::load()?, CString::new(directory.as_os_str().as_bytes())?);
        // SAFETY: each handle is used between its creation and its destruction.
        unsafe {
            let options = (library.options_create)();
            (library.options_set_create_if_missing)(options, 1);
            let database = library.checked(|fault| (library.open)(options, path.as_ptr(), fault));
            (library.options_destroy)(options);
            let database = database?;
            let (reads, writes) = ((library.readoptions_create)(), (library.writeoptions_create)());
            (library.writeoptions_disable_WAL)(writes, 1);
            Ok(Self { library, database, reads, writes })
        }
    }

    pub fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let (put, at, len) = (self.library.put, value.as_ptr(), value.len());
        // SAFETY: the handles live as long as the store, and the slices are only read.
        self.library.checked(|fault| unsafe {
            put(self.database, self.writes, key.as_ptr(), key.len(), at, len, fault)
        })
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let (library, mut len) = (&self.library, 0);
        // SAFETY: as in `put`. A value that is not null has `len` bytes, and is ours to free.
        unsafe {
            let value = library.checked(|fault| {
                (library.get)(self.database, self.reads, key.as_ptr(), key.len(), &mut len, fault)
            })?;
            let copy = (!value.is_null()).then(|| std::slice::from_raw_parts(value, len).to_vec());
            (library.free)(value.cast());
            Ok(copy)
        }
    }

    /// Reads values from `key` on for as long as `more` says, wrapping around at the end. Returns how
    /// many bytes.
    pub fn scan(&self, key: &[u8], mut more: impl FnMut() -> bool) -> u64 {
        let (library, mut bytes) = (&self.library, 0);
        // SAFETY: as in `put`. The iterator is read and advanced only while it is valid.
        unsafe {
            let iterator = (library.create_iterator)(self.database, self.reads);
            (library.iter_seek)(iterator, key.as_ptr(), key.len());
            while more() {
                if (library.iter_valid)(iterator) == 0 {
                    (library.iter_seek_to_first)(iterator);
                    if (library.iter_valid)(iterator) == 0 {
                        break;
                    }
                }
                let mut len = 0;
                (library.iter_value)(iterator, &mut len);
                bytes += len as u64;
                (library.iter_next)(iterator);
            }
            (library.iter_destroy)(iterator);
        }
        bytes
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handles after this.
        unsafe {
            (self.library.readoptions_destroy)(self.reads);
            (self.library.writeoptions_destroy)(self.writes);
            (self.library.close)(self.database);
        }
    }
}
