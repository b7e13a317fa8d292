"""Print the demo's captions as JSON: SmolVLM's answer to one question about each digit."""

import json

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from sffda.data.demo import digits

CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "This is a handwritten digit. Which digit is it?"
BATCH = 20

processor = AutoProcessor.from_pretrained(CAPTIONER, do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(CAPTIONER, dtype=torch.bfloat16)
message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
prompt = processor.apply_chat_template([message], add_generation_prompt=True)

images, _ = digits()
captions = []
for start in range(0, len(images), BATCH):
    batch = [[image.convert("RGB")] for image in images[start : start + BATCH]]
    inputs = processor(text=[prompt] * len(batch), images=batch, return_tensors="pt").to(torch.bfloat16)
    answers = model.generate(**inputs, max_new_tokens=24, do_sample=False)[:, inputs.input_ids.shape[1] :]
    captions += [answer.strip() for answer in processor.batch_decode(answers, skip_special_tokens=True)]
print(json.dumps(captions))
