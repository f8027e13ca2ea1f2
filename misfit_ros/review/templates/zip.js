// A ZIP writer for the KMZ, following PKWARE's APPNOTE. Compression and checksums come from the browser's gzip stream.
const GZIP_HEADER_BYTES = 10;
const GZIP_TRAILER_BYTES = 8;

// Pack [byte count, value] fields as little-endian unsigned integers.
const packIntegers = (...fields) =>
  Uint8Array.from(fields.flatMap(([size, value]) => Array.from({ length: size }, (_, index) => value >>> (8 * index))));

// Return a ZIP archive as a Blob. `files` holds [name, Blob] pairs with ASCII names, in archive order.
async function createZip(files) {
  const [records, directory] = [[], []];
  let offset = 0;
  for (const [name, content] of files) {
    const gzip = await new Response(content.stream().pipeThrough(new CompressionStream("gzip"))).blob();
    const deflated = gzip.slice(GZIP_HEADER_BYTES, -GZIP_TRAILER_BYTES);
    const crc32 = gzip.slice(-GZIP_TRAILER_BYTES, -GZIP_TRAILER_BYTES + 4);
    const sharedFields = [
      packIntegers([2, 20], [2, 0], [2, 8], [2, 0], [2, 0x21]), // version 2.0, no flags, deflate, 00:00, 1980-01-01
      crc32,
      packIntegers([4, deflated.size], [4, content.size], [2, name.length], [2, 0]),
    ];
    records.push(new Blob([packIntegers([4, 0x04034b50]), ...sharedFields, name, deflated]));
    directory.push(
      packIntegers([4, 0x02014b50], [2, 20]),
      ...sharedFields,
      packIntegers([2, 0], [2, 0], [2, 0], [4, 0], [4, offset]), // no comment, disk 0, no attributes
      name,
    );
    offset += records.at(-1).size;
  }
  const centralDirectory = new Blob(directory);
  const counts = packIntegers([4, 0x06054b50], [2, 0], [2, 0], [2, files.length], [2, files.length]);
  const location = packIntegers([4, centralDirectory.size], [4, offset], [2, 0]);
  return new Blob([...records, centralDirectory, counts, location]);
}
