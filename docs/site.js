// MkDocs searches with lunr, which reads - + : ^ ~ as operators, and so fails on `--set` or `norm: rmsnorm`.
window.addEventListener("DOMContentLoaded", () => {
  const post = searchWorker.postMessage.bind(searchWorker);
  searchWorker.postMessage = (message) => post({ query: message.query.replace(/[-+:^~]/g, " ") });
});
