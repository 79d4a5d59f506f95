"""Raw files to token datasets: reading records, rendering chats, and the parallel tokenisation pipeline."""
