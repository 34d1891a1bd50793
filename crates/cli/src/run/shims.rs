//! The libraries that are preloaded into programs: where a package has put them, or else in the cache.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::cache::{Cache, suits_loader};

/// Where they are under the prefix of an installation, whose executable is in `bin`.
pub const DIRECTORY: &str = "lib/cordage";

/// A library that the executable holds. Its name has a hash of it, so another build's is never used.
pub struct Shim {
    pub name: &'static str,
    pub content: &'static [u8],
}

pub static VERBS: Shim = Shim {
    name: concat!("verbs-", env!("CORDAGE_VERBS_HASH"), ".so"),
    content: include_bytes!(concat!(env!("OUT_DIR"), "/verbs.so")),
};
pub static SOCKETS: Shim = Shim {
    name: concat!("cordage-sockets-", env!("CORDAGE_SOCKETS_HASH"), ".so"),
    content: include_bytes!(concat!(env!("OUT_DIR"), "/sockets.so")),
};
pub static REMAP: Shim = Shim {
    name: concat!("cordage-remap-", env!("CORDAGE_REMAP_HASH"), ".so"),
    content: include_bytes!(concat!(env!("OUT_DIR"), "/remap.so")),
};
pub static TIER: Shim = Shim { name: cordage_tier::LIBRARY_NAME, content: cordage_tier::LIBRARY };
pub static ALL: [&Shim; 4] = [&VERBS, &SOCKETS, &REMAP, &TIER];

impl Shim {
    /// Its file, which is unpacked now unless it is installed.
    pub fn path(&self) -> Result<PathBuf> {
        match std::env::current_exe().ok().and_then(|it| installed(&it, self.name)) {
            Some(path) => Ok(path),
            None => Cache::open()?.store(self.name, self.content),
        }
    }
}

/// An executable may lie beside a directory of somebody else's, as in `/tmp`. So the library counts
/// only if nobody but the executable's owner, or root, could have put it there.
fn installed(executable: &Path, name: &str) -> Option<PathBuf> {
    let prefix = executable.parent().filter(|it| it.ends_with("bin"))?.parent()?;
    let (path, owner) = (prefix.join(DIRECTORY).join(name), executable.metadata().ok()?.uid());
    let is_guarded = |path: &Path| {
        path.metadata().is_ok_and(|it| [owner, 0].contains(&it.uid()) && it.mode() & 0o022 == 0)
    };
    let is_usable =
        path.is_file() && suits_loader(&path) && path.ancestors().take(4).all(is_guarded);
    is_usable.then_some(path)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn an_installed_library_is_used_unless_others_could_have_put_it_there() {
        let prefix = tempfile::tempdir_in("/tmp").unwrap();
        let [executable, library] = ["bin/cordage", "lib/cordage/a.so"].map(|file| {
            let path = prefix.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, "").unwrap();
            path
        });
        let chmod =
            |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        library.ancestors().take(4).for_each(|path| chmod(path, 0o755));
        assert_eq!(installed(&executable, "a.so").as_ref(), Some(&library));
        assert_eq!(installed(&executable, "b.so"), None);
        for path in library.ancestors().take(4) {
            chmod(path, 0o757);
            assert_eq!(installed(&executable, "a.so"), None, "{path:?}");
            chmod(path, 0o755);
        }
    }
}
