"""Fine-tuning a language model, beside transformers with peft. Needs the extra `examples`, and genai."""
