// An echo server, or a client that checks one.
const assert = require("assert");
const crypto = require("crypto");
const net = require("net");

const [role, port] = process.argv.slice(2);
if (role === "serve") {
  net.createServer((peer) => peer.pipe(peer)).listen(port, "127.0.0.1");
} else {
  const sent = crypto.randomBytes(20 << 20);
  const pieces = [];
  const peer = net.connect(port, "127.0.0.1");
  let [written, read] = [0, 0];
  const next = () => {
    const piece = sent.subarray(written, (written += 100000));
    piece.length ? peer.write(piece) : peer.end();
  };
  peer.on("connect", next);
  peer.on("data", (piece) => {
    pieces.push(piece);
    if ((read += piece.length) >= Math.min(written, sent.length)) next();
  });
  peer.on("end", () => {
    assert(Buffer.concat(pieces).equals(sent));
    console.log("echoed");
  });
}
