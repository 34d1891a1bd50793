//! Everything that goes through libbpf.

mod complaint;
mod function;

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use cordage_policy::Tables;
use cordage_ring::gate::{Delivery, Staging};
use libbpf_rs::{MapCore, MapHandle, MapType, Object, ObjectBuilder};
use zerocopy::IntoBytes;

use self::complaint::{explain, listen};
use crate::link::{Maps, Settings, State};
use crate::loader::Question;

static GATE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/gate.o"));

fn create(kind: MapType, name: &str, sizes: [usize; 3], flags: u32) -> io::Result<OwnedFd> {
    complaint::check_capabilities()?;
    let options = libbpf_sys::bpf_map_create_opts {
        sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
        map_flags: flags,
        ..Default::default()
    };
    let [key, value, entries] = sizes.map(|size| size as u32);
    let map = listen(|| MapHandle::create(kind, Some(name), key, value, entries, &options));
    map.map_err(explain)?.as_fd().try_clone_to_owned()
}

/// A mappable array with one value of this size, all zeros.
pub(crate) fn array(name: &str, size: usize) -> io::Result<OwnedFd> {
    create(MapType::Array, name, [4, size, 1], libbpf_sys::BPF_F_MMAPABLE)
}

/// The smallest ring buffer.
pub(crate) fn bell() -> io::Result<OwnedFd> {
    create(MapType::RingBuf, "cordage_bell", [0, 0, rustix::param::page_size()], 0)
}

/// The gate's object file, with the operator's function if there is one.
pub(crate) struct Code {
    object: Cow<'static, [u8]>,
    tables: OwnedFd,
    /// The function's own variables and maps, which every link and the judge share.
    shared: Vec<(OsString, OwnedFd)>,
    /// The entry point that runs the function alone.
    judge: Option<OwnedFd>,
}

impl Code {
    /// Links the function in, and has the kernel verify the result.
    pub(crate) fn new(tables: BorrowedFd<'_>, function: Option<&[u8]>) -> io::Result<Self> {
        let tables = tables.try_clone_to_owned()?;
        let mut code = Self { object: GATE.into(), tables, shared: Vec::new(), judge: None };
        let maps = Maps::new()?;
        // With ids that can match, so that the verifier skips nothing that a real link has.
        let crossing = cordage_policy::Crossing {
            source_slot: 0,
            source_id: 1,
            destination_slot: 1,
            destination_id: 2,
        };
        let settings = Settings::new(&crossing, 1);
        let Some(function) = function else { return code.load(&maps, settings).map(|_| code) };

        code.object = function::link(GATE, function)?.into();
        let refused = |error| function::refused("the kernel refuses it", error);
        let judge = code.instantiate("cordage_judge", &maps, settings).map_err(refused)?;
        code.judge = Some(entry(&judge, "cordage_judge")?);
        let is_ours = |name: &OsStr| OURS.iter().any(|ours| name == *ours);
        for map in judge.maps().filter(|map| !is_ours(map.name())) {
            code.shared.push((map.name().into(), map.as_fd().try_clone_to_owned()?));
        }
        code.instantiate("cordage_gate", &maps, settings).map_err(refused)?;
        Ok(code)
    }

    /// Loads a link's program.
    pub(crate) fn load(&self, maps: &Maps, settings: Settings) -> io::Result<OwnedFd> {
        entry(&self.instantiate("cordage_gate", maps, settings).map_err(explain)?, "cordage_gate")
    }

    /// Loads one program of the object, bound to these maps.
    fn instantiate(
        &self,
        program: &str,
        maps: &Maps,
        mut settings: Settings,
    ) -> Result<Object, complaint::Complaint> {
        settings.has_function = self.judge.is_some().into();
        let arrays = [
            (".bss.tables", &self.tables, size_of::<Tables>()),
            (".bss.state", &maps.state, size_of::<State>()),
            (".bss.staging", &maps.staging, size_of::<Staging>()),
            (".bss.delivery", &maps.delivery, size_of::<Delivery>()),
        ];
        listen(|| {
            let mut object = ObjectBuilder::default().name("policy")?.open_memory(&self.object)?;
            for mut other in object.progs_mut() {
                other.set_autoload(other.name() == program);
            }
            for mut map in object.maps_mut() {
                let name = map.name().to_owned();
                if let Some((_, array, size)) = arrays.iter().find(|array| name == array.0) {
                    if map.value_size() as usize != *size {
                        return Err(io::Error::other(format!("{name:?} has the wrong size")).into());
                    }
                    map.reuse_fd(array.as_fd())?;
                } else if name == "gate_bell" {
                    map.reuse_fd(maps.bell.as_fd())?;
                } else if name == ".rodata.gate" {
                    map.set_initial_value(settings.as_bytes())?;
                } else if let Some((_, shared)) = self.shared.iter().find(|map| map.0 == name) {
                    map.reuse_fd(shared.as_fd())?;
                }
            }
            object.load()
        })
    }

    /// Whether the operator's function lets a frame pass. If it cannot be asked, the frame does not.
    #[inline]
    pub(crate) fn allows(&self, mut question: Question) -> bool {
        let Some(judge) = &self.judge else { return true };
        run_with(judge.as_fd(), question.as_mut_bytes()).is_ok_and(|verdict| verdict == 0)
    }
}

/// The gate's own maps. One that the loader supplied has taken on the name that it was made with.
const OURS: [&str; 6] = [
    "cordage_tables",
    "cordage_state",
    "cordage_staging",
    "cordage_ring",
    "cordage_bell",
    ".rodata.gate",
];

fn entry(object: &Object, name: &str) -> io::Result<OwnedFd> {
    let program = object.progs().find(|program| program.name() == name);
    program.ok_or(io::ErrorKind::NotFound)?.as_fd().try_clone_to_owned()
}

/// Runs a program on a context, which the kernel copies in and out.
fn run_with(program: BorrowedFd<'_>, context: &mut [u8]) -> io::Result<u32> {
    let mut options = libbpf_sys::bpf_test_run_opts {
        sz: size_of::<libbpf_sys::bpf_test_run_opts>() as _,
        ctx_in: context.as_mut_ptr().cast_const().cast(),
        ctx_size_in: context.len() as u32,
        ..Default::default()
    };
    // SAFETY: the options lead to nothing but `context`, which is ours to have written.
    match unsafe { libbpf_sys::bpf_prog_test_run_opts(program.as_raw_fd(), &mut options) } {
        0 => Ok(options.retval),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}
