//! Container images of one program, made without Docker.
//!
//! An archive is an OCI image layout with Docker's `manifest.json` besides, so both
//! `ctr images import` and `docker load` read it. The same files always give the same bytes.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

/// Penstock's own image, as the chart names it.
pub const PENSTOCK: &str = concat!("localhost/penstock:", env!("CARGO_PKG_VERSION"));

/// Contents by relative path.
type Files = BTreeMap<PathBuf, Vec<u8>>;

/// A program at the root, and the shared libraries that it needs.
pub struct Image {
    entrypoint: PathBuf,
    files: Files,
}

impl Image {
    pub fn of(program: &Path) -> Result<Self> {
        let name = Path::new(program.file_name().context("a program has a name")?);
        let mut files = Files::from([(name.into(), read(program)?)]);
        for library in libraries(program)? {
            files.insert(library.strip_prefix("/")?.into(), read(&library)?);
        }
        Ok(Self { entrypoint: Path::new("/").join(name), files })
    }

    /// Writes its files into a directory.
    pub fn unpack(&self, root: &Path) -> Result<()> {
        Ok(tar::Archive::new(&*pack(&self.files)?).unpack(root)?)
    }

    /// The archive of an image named `REPOSITORY:TAG`, which runs the program with `arguments`.
    pub fn archive(&self, name: &str, arguments: &[&str]) -> Result<Vec<u8>> {
        let (_, tag) = name.rsplit_once(':').context("an image's name ends in its tag")?;
        let mut archive = Files::new();
        let layer = add_blob(&mut archive, "layer.v1.tar", pack(&self.files)?);
        let config = json!({
            "os": "linux",
            "architecture": architecture(),
            "config": {"Entrypoint": [self.entrypoint], "Cmd": arguments},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let config = add_blob(&mut archive, "config.v1+json", config.to_string().into());
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config,
            "layers": [layer],
        });
        let mut manifest = add_blob(&mut archive, "manifest.v1+json", manifest.to_string().into());
        manifest["annotations"] =
            json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag});

        let for_docker =
            json!({"Config": path(&config), "Layers": [path(&layer)], "RepoTags": [name]});
        for (file, contents) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
            ("manifest.json", json!([for_docker])),
        ] {
            archive.insert(file.into(), contents.to_string().into());
        }
        pack(&archive)
    }
}

fn read(file: &Path) -> Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

/// The loader among them. A static program has none.
fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    // The image will not have what cargo adds to the search path.
    let listing = Command::new("ldd").env_remove("LD_LIBRARY_PATH").arg(program).output();
    let listing = String::from_utf8(listing.context("cannot run ldd")?.stdout)?;
    ensure!(!listing.contains("not found"), "{} lacks a library:\n{listing}", program.display());
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(Into::into).collect())
}

/// As Go spells it.
pub(crate) fn architecture() -> &'static str {
    match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        same => same,
    }
}

/// Returns the blob's descriptor.
fn add_blob(archive: &mut Files, kind: &str, blob: Vec<u8>) -> Value {
    let descriptor = json!({
        "mediaType": format!("application/vnd.oci.image.{kind}"),
        "digest": format!("sha256:{:x}", Sha256::digest(&blob)),
        "size": blob.len(),
    });
    archive.insert(path(&descriptor), blob);
    descriptor
}

fn path(descriptor: &Value) -> PathBuf {
    Path::new("blobs").join(descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

/// A tar file in which root owns everything, and nothing has a date.
fn pack(files: &Files) -> Result<Vec<u8>> {
    let header = |kind, len: usize| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(len as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header
    };
    let mut tar = tar::Builder::new(Vec::new());
    let dirs: BTreeSet<_> = files.keys().flat_map(|file| file.ancestors().skip(1)).collect();
    for dir in dirs.into_iter().filter(|dir| *dir != Path::new("")) {
        tar.append_data(&mut header(EntryType::Directory, 0), dir, io::empty())?;
    }
    for (file, contents) in files {
        tar.append_data(&mut header(EntryType::Regular, contents.len()), file, &**contents)?;
    }
    Ok(tar.into_inner()?)
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Read, time::SystemTime};

    use super::*;

    #[test]
    fn an_archive_does_not_depend_on_where_and_when_the_program_was_built() {
        let [first, second] = [SystemTime::UNIX_EPOCH, SystemTime::now()].map(|built| {
            let dir = tempfile::tempdir().unwrap();
            let program = dir.path().join("true");
            fs::copy("/bin/true", &program).unwrap();
            File::open(&program).unwrap().set_modified(built).unwrap();
            Image::of(&program).unwrap().archive("localhost/true:1", &[]).unwrap()
        });
        assert!(first == second);
    }

    #[test]
    fn dockers_manifest_leads_to_a_layer_with_the_program_and_its_libraries() {
        let image = Image::of(Path::new("/bin/true")).unwrap();
        let archive = unpacked(&image.archive("localhost/true:1", &[]).unwrap());
        let json = |file: &str| serde_json::from_slice::<Value>(&archive[Path::new(file)]).unwrap();
        let manifest = &json("manifest.json")[0];
        let config = json(manifest["Config"].as_str().unwrap());
        let layer = &archive[Path::new(manifest["Layers"][0].as_str().unwrap())];

        assert_eq!(manifest["RepoTags"], json!(["localhost/true:1"]));
        assert_eq!(config["config"]["Entrypoint"], json!(["/true"]));
        assert_eq!(config["rootfs"]["diff_ids"][0], format!("sha256:{:x}", Sha256::digest(layer)));
        let root = unpacked(layer);
        assert!(root[Path::new("true")] == fs::read("/bin/true").unwrap());
        assert!(root.keys().any(|file| file.ends_with("libc.so.6")));
    }

    fn unpacked(tar: &[u8]) -> Files {
        let mut files = Files::new();
        for mut entry in tar::Archive::new(tar).entries().unwrap().map(Result::unwrap) {
            let contents = files.entry(entry.path().unwrap().into()).or_default();
            entry.read_to_end(contents).unwrap();
        }
        files
    }
}
