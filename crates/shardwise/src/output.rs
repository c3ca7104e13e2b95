//! Writing users' files.

use std::io::{self, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;

use crate::Error;

/// Writes the whole text or leaves `path` as it was.
pub fn save(path: &Path, text: &str) -> Result<(), Error> {
    stream(path, |file| file.write_all(text.as_bytes()))
}

/// Replaces a file in one step, or leaves it as it was. A link's target is replaced, not the link, and a pipe or a
/// device such as `/dev/stdout` is written to.
pub(crate) fn write(path: &Path, contents: impl FnOnce() -> io::Result<Vec<u8>>) -> Result<(), Error> {
    stream(path, |file| file.write_all(&contents()?))
}

/// [`write`], for contents that are too large to hold.
pub(crate) fn stream(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let written = if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        std::fs::File::create(path).and_then(|mut file| fill(&mut file))
    } else {
        let file = AtomicWriteFile::open(path.canonicalize().as_deref().unwrap_or(path));
        file.and_then(|mut file| fill(&mut file).and_then(|()| file.commit()))
    };
    written.map_err(|source| Error::Write { path: path.to_owned(), source })
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::os::unix::fs::{FileTypeExt, symlink};
    use std::process::Command;

    /// A process that is killed now leaves nothing behind.
    #[cfg(target_os = "linux")]
    #[test]
    fn a_file_has_no_name_until_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let files = || fs::read_dir(&folder).unwrap().count();
        super::stream(&folder.path().join("file"), |file| file.write_all(b"half").inspect(|()| assert_eq!(files(), 0)))
            .unwrap();
        assert_eq!(files(), 1);
    }

    #[test]
    fn links_and_pipes_stay_what_they_are() {
        let folder = tempfile::tempdir().unwrap();
        let [file, link, pipe] = ["file", "link", "pipe"].map(|name| folder.path().join(name));
        fs::write(&file, "old").unwrap();
        symlink(&file, &link).unwrap();
        super::write(&link, || Ok(b"new".to_vec())).unwrap();
        assert!(link.is_symlink() && fs::read(&file).unwrap() == b"new");

        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let reader = std::thread::spawn({
            let pipe = pipe.clone();
            || fs::read(pipe).unwrap()
        });
        super::write(&pipe, || Ok(b"sent".to_vec())).unwrap();
        assert!(pipe.metadata().unwrap().file_type().is_fifo());
        assert_eq!(reader.join().unwrap(), b"sent");
    }
}
