// The files that the page at `/` sends: which it takes, and how they are made small enough for the server.
const attachments = (() => {
  // How a file starts, since its name and its type may say anything: JPEG, PNG, GIF, BMP, TIFF, WebP and AVI, the
  // family of HEIC, AVIF and MP4, WebM, and PDF.
  const KNOWN = /^(\xff\xd8|\x89PNG|GIF8|BM....\0|II[*+]\0|MM\0[*+]|RIFF....(WEBP|AVI )|....ftyp|\x1aE\xdf\xa3)|%PDF-/s;
  const MOST_PIXELS = 25_000_000;
  const SCALED_PIXELS = 12_000_000; // Safari's canvas holds 16 million

  async function check(file) {
    const head = await file.slice(0, 1024).arrayBuffer().catch(() => null);
    if (!head) throw new Error(`“${file.name}” cannot be opened. If it is a folder, choose the photos inside it.`);
    if (!KNOWN.test(String.fromCharCode(...new Uint8Array(head)))) {
      throw new Error(`“${file.name}” is not a photo, a PDF or a video. Choose one of those, or take a screenshot of it.`);
    }
  }

  function dataUrl(blob, name) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(new Error(`“${name}” cannot be opened any more. Choose it again.`));
      reader.readAsDataURL(blob);
    });
  }

  // A still photo as the browser shows it, or null for a file that it cannot draw or that may have several frames.
  async function still(file) {
    const head = String.fromCharCode(...new Uint8Array(await file.slice(0, 256).arrayBuffer().catch(() => [])));
    return /^GIF8|^II|^MM|acTL|ANIM|avis/.test(head) ? null : createImageBitmap(file).catch(() => null);
  }

  function asJpeg(bitmap, pixels) {
    const scale = Math.min(Math.sqrt(pixels / (bitmap.width * bitmap.height)), 1);
    const canvas = new OffscreenCanvas(Math.ceil(scale * bitmap.width), Math.ceil(scale * bitmap.height));
    const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    return canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
  }

  // A file that fits goes as it is, so that the server reads it as it would for any other client.
  async function within(file, room) {
    const bitmap = await still(file);
    let blob = file;
    if (bitmap && (file.size > room || bitmap.width * bitmap.height > MOST_PIXELS)) {
      let pixels = Math.min(bitmap.width * bitmap.height, SCALED_PIXELS);
      while ((blob = await asJpeg(bitmap, pixels)).size > room && pixels > 10_000) pixels /= 2;
    }
    bitmap?.close();
    if (blob.size <= room) return blob;
    const megabytes = (bytes) => `${Number((bytes / 2 ** 20).toPrecision(2))} MB`;
    throw new Error(
      `“${file.name}” has ${megabytes(file.size)}, and there is room for ${megabytes(room)}. ` +
        "Save a smaller copy, as a JPEG or with only the pages that you need.",
    );
  }

  // Data URLs that together have about `bytes` at most. The smaller files go first, and leave the rest their room.
  async function urls(files, bytes) {
    const found = new Map();
    let room = 0.75 * bytes; // base64 makes four bytes of three
    for (const file of [...files].sort((a, b) => a.size - b.size)) {
      const blob = await within(file, room / (files.length - found.size));
      room -= blob.size;
      found.set(file, await dataUrl(blob, file.name));
    }
    return files.map((file) => found.get(file));
  }

  async function preview(file) {
    const bitmap = await createImageBitmap(file, { resizeWidth: 96, resizeQuality: "medium" }).catch(() => null);
    return bitmap && dataUrl(await asJpeg(bitmap, Infinity), file.name);
  }

  return { check, urls, preview };
})();
