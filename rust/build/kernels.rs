//! Compiles native/ for each GPU architecture, into the files that the crate embeds.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, io};

const DEFAULT_ARCHITECTURES: &str = "gfx90a,gfx942,gfx950";
const SOURCES: &[&str] = &["native/kernels", "native/include/moeway", "native/bitcode"];
const FIND_ROCM: &str = "python/moeway/_backends/gpu/install.py";
const FLAGS: &[&str] = &["--config=native/kernels/flags.cfg", "-Inative/include"];
/// Relocatable code keeps the functions that nothing calls yet. Lifetime intrinsics changed their
/// signature between the LLVMs that may have to read the bitcode.
const BITCODE_FLAGS: &[&str] = &[
    "-c",
    "-emit-llvm",
    "-fgpu-rdc",
    "--no-gpu-bundle-output",
    "-Xclang",
    "-disable-lifetime-markers",
];
const NO_COMPILER: &str = "there is no compiler for AMD GPUs; set ROCM_PATH to a ROCm \
                           installation, or install clang-22, clang-tools-22 and lld-22";

/// Writes `kernels.hipfb` and `bitcode.rs`, which hold no code in a CPU-only build. It also tells
/// the crate, through environment variables, for which architectures and by which compiler they
/// were made.
///
/// `MOEWAY_ROCM_ARCHS` is a list of architectures, `default` or `none`. If it asks for any
/// architecture, a missing compiler is an error. If it is unset, the build then goes on for the CPU
/// only.
pub fn build() -> Result<(), String> {
    for folder in SOURCES {
        println!("cargo::rerun-if-changed={folder}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let asked = variable("MOEWAY_ROCM_ARCHS");
    let mut architectures = architectures(asked.as_deref().unwrap_or("default"))?;
    let write = |name: &str, bytes: &[u8]| fs::write(out.join(name), bytes).map_err(at(&out));
    let (mut bundle, mut bitcode, mut compiled_by) = (Vec::new(), String::new(), String::new());
    match Compiler::find(&out)? {
        _ if architectures.is_empty() => {}
        Some(compiler) => {
            compiled_by.clone_from(&compiler.name);
            let targets = format!("--offload-arch={}", architectures.join(","));
            bundle = compiler.compile("native/kernels/module.hip", &[&targets])?;
            for (idx, name) in architectures.iter().enumerate() {
                let target = format!("--offload-arch={name}");
                let flags = [BITCODE_FLAGS, &[&target]].concat();
                write(
                    &format!("{idx}.bc"),
                    &compiler.compile("native/bitcode/mori_shmem.hip", &flags)?,
                )?;
                bitcode += &format!("include_bytes!(\"{idx}.bc\"),");
            }
        }
        None if asked.is_some() => {
            return Err(format!("the GPU kernels are required, but {NO_COMPILER}"));
        }
        None => {
            println!("cargo::warning=building for the CPU only: {NO_COMPILER}");
            // A file that does not exist is always out of date, so the next build looks again.
            println!(
                "cargo::rerun-if-changed={}",
                out.join("no-compiler").display()
            );
            architectures.clear();
        }
    }
    println!(
        "cargo::rustc-env=MOEWAY_BUILT_ARCHS={}",
        architectures.join(",")
    );
    println!("cargo::rustc-env=MOEWAY_GPU_COMPILER={compiled_by}");
    write("bitcode.rs", format!("&[{bitcode}]").as_bytes())?;
    write("kernels.hipfb", &bundle)
}

/// Reads an environment variable, and makes cargo build again if it changes.
fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn architectures(list: &str) -> Result<Vec<&str>, String> {
    let list = match list {
        "default" => DEFAULT_ARCHITECTURES,
        "none" => "",
        list => list,
    };
    let names = Vec::from_iter(list.split([',', ';', ' ']).filter(|name| !name.is_empty()));
    match names.iter().find(|name| !name.starts_with("gfx9")) {
        Some(name) => Err(format!(
            "MOEWAY_ROCM_ARCHS names {name}, but the kernels need the 64-lane waves of a gfx9 \
             architecture, such as {DEFAULT_ARCHITECTURES}"
        )),
        None => Ok(names),
    }
}

/// The compiler of the ROCm installation that the package would use at run time.
fn rocm_compiler() -> Option<PathBuf> {
    println!("cargo::rerun-if-changed={FIND_ROCM}");
    variable("ROCM_PATH");
    // maturin sets this to the Python that it builds for. Its path changes with every isolated
    // build, so a change must not make cargo build again.
    let python = env::var("PYO3_PYTHON").unwrap_or_else(|_| "python3".into());
    let output = Command::new(python).arg(FIND_ROCM).output().ok()?;
    let path = String::from_utf8(output.stdout).ok()?;
    (!path.trim().is_empty()).then(|| path.trim().into())
}

fn at(path: &Path) -> impl Fn(io::Error) -> String {
    move |error| format!("{}: {error}", path.display())
}

/// Hashes the names and the contents of all that is under `path`.
fn hash_files(path: &Path, hasher: &mut DefaultHasher) -> Result<(), String> {
    let Ok(entries) = fs::read_dir(path) else {
        (path, fs::read(path).map_err(at(path))?).hash(hasher);
        return Ok(());
    };
    let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    paths.sort();
    paths.iter().try_for_each(|path| hash_files(path, hasher))
}

struct Compiler {
    path: PathBuf,
    /// The first line of what it says of its version.
    name: String,
    /// A hash of the compiler's version, the flags and every source. Each key of the cache starts
    /// from it.
    inputs: DefaultHasher,
    /// The folder of compiled outputs. All of cargo's profiles share it, since each would otherwise
    /// compile the same kernels.
    cache: PathBuf,
}

impl Compiler {
    /// ROCm's own compiler if there is one, or else clang-22.
    fn find(out: &Path) -> Result<Option<Self>, String> {
        let mut candidates = rocm_compiler().into_iter().chain(["clang-22".into()]);
        let Some((path, version)) = candidates.find_map(|path| {
            let output = Command::new(&path).arg("--version").output().ok()?;
            output.status.success().then_some((path, output.stdout))
        }) else {
            return Ok(None);
        };
        let mut build = cc::Build::new();
        build
            .compiler(&path)
            .no_default_flags(true)
            .inherit_rustflags(false);
        if !build
            .try_get_compiler()
            .map_err(|error| error.to_string())?
            .is_like_clang()
        {
            return Err(format!("{} is not a clang", path.display()));
        }

        let mut inputs = DefaultHasher::new();
        (&version, FLAGS).hash(&mut inputs);
        for folder in SOURCES {
            hash_files(Path::new(folder), &mut inputs)?;
        }
        // `OUT_DIR` is TARGET/PROFILE/build/PACKAGE/out.
        let target = out
            .ancestors()
            .take(5)
            .find(|folder| folder.join(".rustc_info.json").exists());
        let cache = target.unwrap_or(out).join("kernels");
        fs::create_dir_all(&cache).map_err(at(&cache))?;
        Ok(Some(Self {
            path,
            name: (String::from_utf8_lossy(&version).lines().take(1)).collect(),
            inputs,
            cache,
        }))
    }

    /// The compiler's output for `source`.
    fn compile(&self, source: &str, flags: &[&str]) -> Result<Vec<u8>, String> {
        let mut key = self.inputs.clone();
        (source, flags).hash(&mut key);
        let cached = self.cache.join(format!("{:016x}", key.finish()));
        if let Ok(bytes) = fs::read(&cached) {
            return Ok(bytes);
        }
        let fresh = cached.with_extension(process::id().to_string());
        let mut command = Command::new(&self.path);
        command
            .args(FLAGS)
            .args(flags)
            .arg(source)
            .arg("-o")
            .arg(&fresh);
        let output = command.output().map_err(at(&self.path))?;
        let messages = String::from_utf8_lossy(&output.stderr);
        eprint!("{messages}");
        if !output.status.success() {
            return Err(format!(
                "{} could not compile {source}: {}; MOEWAY_ROCM_ARCHS chooses other \
                 architectures, and MOEWAY_ROCM_ARCHS=none builds for the CPU only",
                self.path.display(),
                messages
                    .lines()
                    .find(|line| line.contains("error"))
                    .unwrap_or_default()
            ));
        }
        fs::rename(&fresh, &cached)
            .and_then(|()| fs::read(&cached))
            .map_err(at(&cached))
    }
}
